//! The declarations, against the installed libfabric's own headers.

use std::io::Write;
use std::process::{Command, Stdio};

use symcoll_fabric::libfabric::abi::{CONSTANTS, FIELDS};

/// The compiler's complaints about some assertions.
fn complaints(claims: impl Iterator<Item = String>) -> String {
    let headers = ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_errno", "fi_tagged"]
        .map(|name| format!("#include <rdma/{name}.h>\n"));
    let source: String = headers
        .into_iter()
        .chain(claims.map(|call_id| format!("_Static_assert({call_id}, \"{call_id}\");\n")))
        .collect();
    let mut gcc = Command::new("gcc")
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    gcc.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    String::from_utf8(gcc.wait_with_output().unwrap().stderr).unwrap()
}

#[test]
fn every_field_and_constant_matches() {
    let fields = FIELDS.iter().map(|(owner, field, offset, size)| {
        let field = field.trim_start_matches("r#");
        format!("offsetof(struct {owner}, {field}) == {offset} && sizeof ((struct {owner} *)0)->{field} == {size}")
    });
    let constants = CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}ull"));
    assert_eq!(complaints(fields.chain(constants)), "");
    assert!(complaints(["FI_TAGGED == 1".to_owned()].into_iter()).contains("FI_TAGGED == 1"));
}
