//! The bootstrap's messages, whole, in pieces and damaged.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde::Serialize;
use serde::de::DeserializeOwned;
use symcoll_core::{Error, Result};
use symcoll_runtime::bootstrap::{ConnectRequest, Connection, JobId};

const LIMIT: usize = 1024;

fn encode(message: &impl Serialize) -> Vec<u8> {
    let ((near, mut far), mut bytes) = (UnixStream::pair().unwrap(), Vec::new());
    Connection::new(near).unwrap().send(message, None).unwrap();
    far.read_to_end(&mut bytes).unwrap();
    bytes
}

/// What a connection makes of `bytes`, after which its peer closes.
fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (near, mut far) = UnixStream::pair().unwrap();
    far.write_all(bytes).unwrap();
    drop(far);
    Connection::new(near).unwrap().receive(LIMIT).ok().map(Option::unwrap)
}

fn survives_damage<T>(message: T, at: usize, junk: &[u8])
where
    T: Serialize + DeserializeOwned + PartialEq + std::fmt::Debug,
{
    let mut bytes = encode(&message);
    let at = at % bytes.len();
    assert_eq!(decode(&bytes), Some(message));
    assert_eq!(decode::<T>(&bytes[..at]), None);
    bytes.splice(at..=at, junk.iter().copied());
    if let Some(other) = decode::<T>(&bytes) {
        assert_eq!(decode(&encode(&other)), Some(other));
    }
}

proptest! {
    #![proptest_config(Config { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_damaged_message_is_dropped_or_is_some_message(at in 0usize..40, junk in prop::collection::vec(any::<u8>(), 0..6), nonce: u128) {
        let request = ConnectRequest { version: "0.1.0".into(), rank: 3, size: 300, settings: vec![0, 1, 0], nonce };
        survives_damage(request, at, &junk);
        survives_damage::<Result<()>>(Err(Error::Startup("a rank is missing".into())), at, &junk);
    }
}

#[test]
fn a_message_may_arrive_a_byte_at_a_time_but_may_not_pass_the_limit() {
    let (near, mut far) = UnixStream::pair().unwrap();
    let mut connection = Connection::new(near).unwrap();
    for byte in encode(&"text") {
        assert_eq!(connection.receive::<String>(LIMIT).unwrap(), None);
        far.write_all(&[byte]).unwrap();
    }
    assert_eq!(connection.receive::<String>(LIMIT).unwrap().unwrap(), "text");
    assert_eq!(decode::<Vec<u8>>(&encode(&vec![0u8; LIMIT])), None);
}

#[test]
fn a_proof_holds_only_for_its_id_and_fields() {
    let [id, other] = ["one", "two"].map(|text| JobId::from(text.to_owned()));
    let proof = id.prove(("ab", "c"));
    assert!(id.verify(("ab", "c"), proof));
    assert!(!id.verify(("a", "bc"), proof) && !other.verify(("ab", "c"), proof));
}
