//! The bootstrap's messages, on damaged input.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use symcoll_core::Error;
use symcoll_runtime::bootstrap::Message;

proptest! {
    #![proptest_config(Config { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_damaged_message_is_dropped_or_is_some_message(at in 0usize..40, junk in prop::collection::vec(any::<u8>(), 0..6), proof: u128) {
        let hello = Message::Hello { version: "0.1.0".into(), proof, rank: 3, size: 300 };
        for message in [hello, Message::Outcome(Err(Error::Startup("a rank is missing".into())))] {
            let mut bytes = message.encode();
            prop_assert_eq!(Message::decode(&bytes), Some(message));
            prop_assert_eq!(Message::decode(&bytes[..at % bytes.len()]), None);
            bytes.splice(at % bytes.len()..=at % bytes.len(), junk.iter().copied());
            if let Some(other) = Message::decode(&bytes) {
                prop_assert_eq!(Message::decode(&other.encode()), Some(other));
            }
        }
    }
}
