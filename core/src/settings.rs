//! The settings, and how they are read from the environment.

use std::str::FromStr;
use std::time::Duration;

use strum::{Display, EnumString, VariantArray, VariantNames};

use crate::{Error, Result, Timeout, log};

/// The ways in which a collective moves data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, Display, VariantNames, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Algorithm {
    /// Ranks read and write each other's symmetric buffers, with no staging.
    Direct,
    /// Senders put their data into inboxes, and each receiver reads all that it needs.
    OneShot,
    /// Each rank reduces one shard of the data, and then the receivers collect the shards.
    TwoShot,
}

/// The vector instructions that the kernels use.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    EnumString,
    Display,
    VariantNames,
    VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub enum Simd {
    /// What every processor of the architecture has: SSE2 or NEON.
    Baseline,
    /// AVX2 and F16C.
    Avx2,
    /// AVX-512, as on Ice Lake, Zen 4 and later.
    Avx512,
}

/// How ranks reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, Display, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum Transport {
    /// Through shared memory where they have it, and otherwise through libfabric.
    Auto,
    /// Through libfabric alone, as if each had a host of its own.
    Fabric,
}

/// What happens when a call fails after it was put on a stream that the program lent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, Display, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum DeviceErrors {
    /// The error is printed and the stream's later work never runs, since it would read garbage.
    /// A GPU's context fails, and on an NPU the process ends.
    Fatal,
    /// The stream goes on, and the program asks the team for errors before it trusts any result.
    Recoverable,
}

/// One rank's settings. Each field but `interrupted` has an environment variable.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// `SYMCOLL_TIMEOUT`: how long start-up or one wait may take.
    pub timeout: Duration,
    /// `SYMCOLL_WARN_AFTER`: how long a wait lasts before it is logged.
    pub warn_after: Duration,
    /// `SYMCOLL_LOG`: how much is written to standard error.
    pub log: log::Level,
    /// `SYMCOLL_ALGORITHM`: the algorithm to use wherever it applies.
    pub algorithm: Option<Algorithm>,
    /// `SYMCOLL_SIMD`: the widest instructions that the kernels may use.
    pub simd: Simd,
    /// `SYMCOLL_THREADS`: threads for a large copy or reduction, instead of the rank's own cores.
    pub threads: Option<usize>,
    /// `SYMCOLL_MEMORY_LIMIT`: the most symmetric memory that this rank may hold, in bytes.
    pub memory_limit: Option<usize>,
    /// `SYMCOLL_FIRST_CALL`: the number of each team's first collective. It tests wrap-around.
    pub first_call: u64,
    /// `SYMCOLL_TRANSPORT`: how ranks reach each other.
    pub transport: Transport,
    /// `SYMCOLL_INTERFACE`: the name or address of the network interface to use.
    pub interface: Option<String>,
    /// `SYMCOLL_LINK_TIMEOUT`: how long another host may go without answering.
    pub link_timeout: Duration,
    /// `SYMCOLL_DEVICE_ERRORS`: whether a failed call on a borrowed stream stops that stream.
    pub device_errors: DeviceErrors,
    /// Polled about every 10 ms by a long wait, which fails the team if this returns true.
    pub interrupted: fn() -> bool,
    /// The latest timeout whose source is known. If `timeout` differs, the program assigned it.
    attributed_timeout: Timeout,
}

impl Default for Settings {
    fn default() -> Self {
        let timeout = Duration::from_secs(600);
        Self {
            timeout,
            attributed_timeout: Timeout::new(timeout, "default; SYMCOLL_TIMEOUT changes it"),
            device_errors: DeviceErrors::Fatal,
            warn_after: Duration::from_secs(30),
            log: log::Level::Warn,
            algorithm: None,
            simd: Simd::Avx512,
            threads: None,
            memory_limit: None,
            first_call: 1,
            transport: Transport::Auto,
            interface: None,
            link_timeout: Duration::from_secs(10),
            interrupted: || false,
        }
    }
}

impl Settings {
    /// The defaults, changed by this process's environment.
    pub fn from_env() -> Result<Self> {
        Self::default().with_env()
    }

    /// These settings, changed by this process's environment.
    pub fn with_env(mut self) -> Result<Self> {
        for (name, value) in std::env::vars_os() {
            self.set(&name.to_string_lossy(), &value.to_string_lossy())?;
        }
        Ok(self)
    }

    /// The timeout, and what set it.
    pub fn timeout(&self) -> Timeout {
        let known = Some(&self.attributed_timeout).filter(|known| known.limit == self.timeout);
        known.cloned().unwrap_or_else(|| Timeout::new(self.timeout, "Settings::timeout"))
    }

    /// Sets the timeout, and what errors give as its source.
    pub fn set_timeout(&mut self, timeout: Timeout) {
        (self.timeout, self.attributed_timeout) = (timeout.limit, timeout);
    }

    /// The settings that all ranks must share, each with its variable.
    pub fn shared(&self) -> [(&'static str, u64); 3] {
        let algorithm = self.algorithm.map_or(0, |forced| forced as u64 + 1);
        [
            ("SYMCOLL_ALGORITHM", algorithm),
            ("SYMCOLL_FIRST_CALL", self.first_call),
            ("SYMCOLL_TRANSPORT", self.transport as u64),
        ]
    }

    /// Applies one environment variable. A blank value, or a name that is no setting, does nothing.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let text = value.trim().to_lowercase();
        if text.is_empty() {
            return Ok(());
        }
        let unless = |word: &str| Some(text.as_str()).filter(|text| *text != word);
        let mut apply = || {
            match name {
                "SYMCOLL_TIMEOUT" => {
                    self.set_timeout(Timeout::new(parse_duration(&text)?, "SYMCOLL_TIMEOUT"))
                }
                "SYMCOLL_DEVICE_ERRORS" => self.device_errors = choice(&text)?,
                "SYMCOLL_WARN_AFTER" => self.warn_after = parse_duration(&text)?,
                "SYMCOLL_LOG" => self.log = choice(&text)?,
                "SYMCOLL_ALGORITHM" => self.algorithm = unless("auto").map(choice).transpose()?,
                "SYMCOLL_SIMD" => self.simd = choice(&text.replace(['-', '_'], ""))?,
                "SYMCOLL_THREADS" => {
                    self.threads = unless("auto").map(|text| number(text, 1024)).transpose()?;
                }
                "SYMCOLL_MEMORY_LIMIT" => {
                    self.memory_limit = unless("none").map(parse_size).transpose()?;
                }
                "SYMCOLL_FIRST_CALL" => self.first_call = number(&text, 1 << 62)? as u64,
                "SYMCOLL_TRANSPORT" => self.transport = choice(&text)?,
                "SYMCOLL_INTERFACE" => self.interface = unless("auto").map(|_| value.trim().into()),
                "SYMCOLL_LINK_TIMEOUT" => self.link_timeout = parse_duration(&text)?,
                _ => {}
            }
            Ok(())
        };
        apply().map_err(|problem: String| Error::Setting(format!("{name}={value:?}: {problem}")))
    }
}

/// Reads a size such as `4096`, `64M` or `1.5 GiB`. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<usize, String> {
    // The library can overflow as it rounds a number with more digits than a u64 holds.
    let size = Some(text.trim())
        .filter(|text| {
            text.bytes().filter(u8::is_ascii_digit).count() <= u64::MAX.ilog10() as usize
        })
        .and_then(|text| parse_size::Config::new().with_binary().parse_size(text).ok())
        .and_then(|size| usize::try_from(size).ok());
    size.ok_or_else(|| "expected a size such as 4096, 64K, 64M or 1GiB".into())
}

/// Reads a positive duration such as `90`, `500ms` or `1h 30min`. A bare number counts seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "expected a positive duration such as 90, 500ms, 30s or 10min".into())
}

fn number(text: &str, most: usize) -> Result<usize, String> {
    let number = text.parse().ok().filter(|number| (1..=most).contains(number));
    number.ok_or_else(|| format!("expected a whole number from 1 to {most}"))
}

fn choice<T: FromStr + VariantNames>(text: &str) -> Result<T, String> {
    let choice = text.replace(['_', ' '], "-").parse();
    choice.map_err(|_| format!("expected one of {}", T::VARIANTS.join(", ")))
}
