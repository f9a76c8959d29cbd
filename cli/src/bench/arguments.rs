//! The flags of `symcoll bench`. The short ones are those of nccl-tests.

use std::path::PathBuf;

use clap::ValueEnum;
use strum::VariantArray;
use symcoll::{DType, Op};
use symcoll_core::{OpKind, parse_size};

/// The most sizes in one sweep.
const MAX_SIZES: usize = 100_000;

#[derive(clap::Args)]
pub struct Arguments {
    /// What to time; several may be given, with commas
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        value_delimiter = ',',
        default_value = "allreduce"
    )]
    pub op: Vec<Operation>,
    /// Ranks to start, when no launcher has [default: 2]
    #[arg(long, value_parser = crate::ranks)]
    pub ranks: Option<usize>,
    /// Where the ranks run
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub backend: Backend,
    /// Where the buffers are
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub memory: Memory,
    /// What is timed [default: fresh; graph on a GPU, loop on an NPU]
    #[arg(long, value_enum, ignore_case = true)]
    pub mode: Option<Mode>,
    /// How to print the results
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub format: Format,
    /// Also draw latency and bandwidth against size
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,

    /// The first size, such as 8 or 64K: the larger of a rank's input and output [default: 8]
    #[arg(short = 'b', long, value_parser = parse_size)]
    minbytes: Option<usize>,
    /// The last size [default: 32M]
    #[arg(short = 'e', long, value_parser = parse_size)]
    maxbytes: Option<usize>,
    /// Multiply the size by this each step [default: 4]
    #[arg(short = 'f', long, value_parser = clap::value_parser!(u32).range(2..))]
    stepfactor: Option<u32>,
    /// Add this to the size each step
    #[arg(short = 'i', long, value_parser = parse_size, conflicts_with = "stepfactor")]
    stepbytes: Option<usize>,
    /// Report the mean of this many calls, instead of the median of 15 samples of about 4 ms
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u32).range(1..))]
    pub iters: Option<u32>,
    /// Untimed calls before each size [default: one for each rank]
    #[arg(short = 'w', long, alias = "warmup_iters")]
    pub warmup_iters: Option<u32>,
    /// How many calls to verify at each size; 0 turns verification off
    #[arg(short = 'c', long, default_value_t = 1)]
    pub check: u32,
    /// The element type, such as f32, float, bf16, half or int8, or all
    #[arg(short = 'd', long, default_value = "f32", value_parser = dtypes)]
    datatype: Choice<DType>,
    /// The operator: sum, prod, min, max, avg, scaledsum, and, or, xor, or all
    #[arg(short = 'o', long, default_value = "sum", value_parser = operators)]
    redop: Choice<OpKind>,
    /// The root [default: each rank in turn]
    #[arg(short = 'r', long)]
    pub root: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, strum::Display)]
#[value(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Operation {
    #[value(alias = "all_reduce")]
    Allreduce,
    Broadcast,
    Alltoall,
    Alltoallv,
    #[value(alias = "all_gather")]
    Allgather,
    #[value(alias = "reduce-scatter")]
    ReduceScatter,
    Reduce,
    Gather,
    Scatter,
    Scan,
    Sendrecv,
    Put,
    Get,
    #[value(alias = "put-signal")]
    PutSignal,
    #[value(alias = "fetch-add")]
    FetchAdd,
    Barrier,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Backend {
    #[default]
    Cpu,
    Hip,
    Cuda,
    Acl,
}

impl Backend {
    pub fn device(self) -> Option<symcoll::device::Backend> {
        match self {
            Self::Cpu => None,
            Self::Hip => Some(symcoll::device::Backend::Hip),
            Self::Cuda => Some(symcoll::device::Backend::Cuda),
            Self::Acl => Some(symcoll::device::Backend::Acl),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Memory {
    /// Allocated by the team
    #[default]
    Symmetric,
    /// Allocated by the program
    Private,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Mode {
    /// The call alone, between writing its input and reading its output
    #[default]
    Fresh,
    /// Writing the input, the call, and reading the output
    Step,
    /// Calls back to back on untouched buffers, as in nccl-tests
    Loop,
    /// The same on a GPU, as replays of one graph
    Graph,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Csv,
    Json,
}

/// One value, or all of them.
#[derive(Clone)]
struct Choice<T>(Vec<T>);

impl Operation {
    pub fn reduces(self) -> bool {
        matches!(self, Self::Allreduce | Self::ReduceScatter | Self::Reduce | Self::Scan)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// What turns bytes a second into bus bandwidth, as nccl-tests defines it.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let remote = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::Allreduce => 2.0 * remote,
            Self::Alltoall | Self::Alltoallv | Self::Allgather | Self::ReduceScatter => remote,
            Self::Gather | Self::Scatter => remote,
            _ => 1.0,
        }
    }
}

impl Arguments {
    /// The mode, if the backend has it.
    pub fn mode(&self) -> Result<Mode, String> {
        match (self.backend, self.mode) {
            (Backend::Cpu, Some(Mode::Graph)) => Err("--mode graph needs a GPU backend".into()),
            (Backend::Cpu, mode) => Ok(mode.unwrap_or_default()),
            (Backend::Acl, None | Some(Mode::Loop)) => Ok(Mode::Loop),
            (Backend::Acl, _) => Err("--backend acl has only --mode loop".into()),
            (_, Some(Mode::Fresh | Mode::Step)) => {
                Err("a GPU backend has --mode graph and --mode loop".into())
            }
            (_, mode) => Ok(mode.unwrap_or(Mode::Graph)),
        }
    }

    /// The sizes to time, in bytes.
    pub fn sizes(&self) -> Result<Vec<usize>, String> {
        let first = self.minbytes.unwrap_or(self.maxbytes.unwrap_or(8).min(8));
        let last = self.maxbytes.unwrap_or(first.max(32 << 20));
        if first > last {
            return Err(format!("-b {first} is larger than -e {last}"));
        }
        if last > symcoll::limits::MAX_ALLOCATION {
            return Err(format!(
                "-e {last} is past the limit of {} bytes",
                symcoll::limits::MAX_ALLOCATION
            ));
        }
        let next = |&size: &usize| match self.stepbytes {
            Some(step) => size.checked_add(step),
            None => size.checked_mul(self.stepfactor.unwrap_or(4) as usize).map(|size| size.max(1)),
        };
        let sizes = std::iter::successors(Some(first), next).take_while(|&size| size <= last);
        let sizes = Vec::from_iter(sizes.take(MAX_SIZES + 1));
        if sizes.len() > MAX_SIZES {
            return Err(format!("-i gives more than {MAX_SIZES} sizes: take a larger step"));
        }
        Ok(sizes)
    }

    /// The valid pairs of type and operator for `operation`.
    pub fn variants(&self, operation: Operation) -> Result<Vec<(DType, Option<Op>)>, String> {
        let dtypes = self.datatype.0.iter().copied();
        match operation {
            Operation::FetchAdd | Operation::Barrier => return Ok(vec![(DType::U64, None)]),
            _ if !operation.reduces() => return Ok(dtypes.map(|dtype| (dtype, None)).collect()),
            _ => {}
        }
        let ops = self.redop.0.iter().map(|kind| kind.with_factor(2.0));
        let pairs = dtypes.flat_map(|dtype| {
            ops.clone().map(move |op| op.check(dtype).map(|()| (dtype, Some(op))))
        });
        let (valid, invalid): (Vec<_>, Vec<_>) = pairs.partition(Result::is_ok);
        let pairs = if valid.is_empty() { invalid } else { valid };
        pairs.into_iter().collect::<Result<_, _>>().map_err(|error| error.to_string())
    }
}

fn dtypes(text: &str) -> Result<Choice<DType>, String> {
    let name = match text.trim().to_lowercase().as_str() {
        "half" => "f16".into(),
        "float" => "f32".into(),
        "double" => "f64".into(),
        name => {
            name.replace("uint", "u").replace("int", "i").replace("float", "f").replace("fp", "f")
        }
    };
    choice(&name)
}

fn operators(text: &str) -> Result<Choice<OpKind>, String> {
    choice(&text.trim().to_lowercase().replace("mulsum", "scaledsum"))
}

fn choice<T: VariantArray + std::str::FromStr + ToString + Copy>(
    name: &str,
) -> Result<Choice<T>, String> {
    if name == "all" {
        return Ok(Choice(T::VARIANTS.to_vec()));
    }
    name.parse().map(|one| Choice(vec![one])).map_err(|_| {
        format!(
            "expected all, or one of {}",
            Vec::from_iter(T::VARIANTS.iter().map(T::to_string)).join(", ")
        )
    })
}
