//! The settings parser, on input as people give it.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use symcoll_core::{Algorithm, Error, Settings, Simd, log};

const NAMES: [&str; 8] =
    ["TIMEOUT", "WARN_AFTER", "LOG", "ALGORITHM", "SIMD", "THREADS", "MEMORY_LIMIT", "FIRST_CALL"];

fn with(name: &str, value: &str) -> Result<Settings, Error> {
    let mut settings = Settings::default();
    settings.set(&format!("SYMCOLL_{name}"), value).map(|()| settings)
}

#[test]
fn values_work_as_people_type_them() {
    for text in ["64M", "64m", "64MiB", "64 mb", " 64 MIB\r\n", "67108864", "0.0625g", "65_536K"] {
        assert_eq!(with("MEMORY_LIMIT", text).unwrap().memory_limit, Some(64 << 20), "{text:?}");
    }
    for text in [
        "90",
        "90s",
        "90 S\r",
        "1.5m",
        "1.5 MIN",
        "1m 30s",
        "1M30S",
        "90000ms",
        "90 seconds",
        "9e1",
    ] {
        assert_eq!(with("TIMEOUT", text).unwrap().timeout, Duration::from_secs(90), "{text:?}");
    }
    for text in ["two-shot", "TWO_SHOT", " Two Shot\n"] {
        assert_eq!(with("ALGORITHM", text).unwrap().algorithm, Some(Algorithm::TwoShot));
    }
    assert_eq!(with("ALGORITHM", "Auto").unwrap().algorithm, None);
    assert_eq!(with("SIMD", "AVX-2").unwrap().simd, Simd::Avx2);
    assert_eq!(with("LOG", "DEBUG ").unwrap().log, log::Level::Debug);
    assert_eq!(with("TIMEOUT", " ").unwrap().timeout, Duration::from_secs(600));
}

#[test]
fn a_malformed_value_names_its_variable() {
    let bad = [
        (
            "TIMEOUT",
            &["0", "-1", "soon", "nan", "inf", "1,5", "1e400", "99999999999999999999999s"][..],
        ),
        ("MEMORY_LIMIT", &["-1", "lots", "64 MM", "1,5G", "1e30", "M", "18446744073709551615.5"]),
        ("THREADS", &["0", "1.5", "99999"]),
        ("ALGORITHM", &["ring"]),
    ];
    for (name, text) in
        bad.into_iter().flat_map(|(name, texts)| texts.iter().map(move |text| (name, text)))
    {
        let error = with(name, text).expect_err(text).to_string();
        assert!(error.starts_with(&format!("SYMCOLL_{name}={text:?}: expected ")), "{error}");
    }
}

proptest! {
    #![proptest_config(Config { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_setting_is_taken_or_named(name in prop::sample::select(&NAMES[..]), text in "[-+0-9. _eE]{0,24}(ns|ms|s|m|h|y|k|gib|\\PC{0,3}){0,3}") {
        if let Err(error) = with(name, &text) {
            prop_assert!(matches!(&error, Error::Setting(message) if message.contains(name)));
        }
    }
}
