//! Compares the backend's declarations with the vendor's headers and libraries. `TORCH_NPU` names a
//! folder with these members of the torch-npu wheel:
//!
//! - `torch_npu/include/third_party/acl/inc/acl/*`
//! - `torch_npu/include/third_party/op-plugin/op_plugin/utils/op_api_common_base.h`
//! - `torch_npu/lib/libtorch_npu.so`
//! - `torch_npu.libs/libacl_rt-*.so`
//!
//! The wheel does not declare the calls that plan operators, so only their names are checked.

use std::io::Write;
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use symcoll_acl::api::{CONSTANTS, Operators, PhysicalMemory, Runtime, Tensors};
use symcoll_device::loader::Declaration;

/// `fits<Ours, Theirs>` holds if our type, spelled in C++, may stand for the vendor's.
const RULES: &str = r#"
#include <cstddef>
#include <tuple>
#include <type_traits>
#include "acl/acl.h"
using namespace std;

struct Handle;
template <class T> concept Complete = requires { sizeof(T); };

template <class Ours, class Theirs> constexpr bool fits() {
    if constexpr (is_same_v<Ours, Handle>) {
        // Only an opaque object may be const: a `const void *` is data, and is declared as such.
        using Target = remove_pointer_t<Theirs>;
        return is_pointer_v<Theirs> && (is_same_v<Target, void> || (is_class_v<Target> && !Complete<Target>));
    } else if constexpr (is_pointer_v<Ours> && is_pointer_v<Theirs>) {
        using A = remove_pointer_t<Ours>;
        using B = remove_pointer_t<Theirs>;
        return is_const_v<A> == is_const_v<B> && fits<remove_const_t<A>, remove_const_t<B>>();
    } else if constexpr (is_enum_v<Theirs>) {
        return is_same_v<Ours, int> && sizeof(Theirs) == sizeof(int);
    } else {
        return is_same_v<Ours, Theirs>;
    }
}

template <class F> struct Parts;
template <class R, class... A> struct Parts<R (*)(A...)> {
    using Result = R;
    static constexpr size_t count = sizeof...(A);
    template <size_t I> using Argument = tuple_element_t<I, tuple<A...>>;
};
"#;

fn wheel(member: &str) -> PathBuf {
    let folder = std::env::var_os("TORCH_NPU").expect("set TORCH_NPU to the unpacked wheel");
    Path::new(&folder).join(member)
}

/// A Rust type, as `stringify!` writes it, in C++.
fn spell(rust: &str) -> String {
    if let Some(pointer) = rust.strip_prefix('*') {
        let (mutability, target) = pointer.trim().split_once(char::is_whitespace).unwrap();
        let qualifier = if mutability == "const" { " const" } else { "" };
        return format!("{}{qualifier} *", spell(target.trim()));
    }
    let name = match rust {
        "Handle" => "Handle",
        "PhysicalMemory" => "aclrtPhysicalMemProp",
        "c_void" => "void",
        "c_char" => "char",
        "c_int" | "i32" => "int32_t",
        "u32" => "uint32_t",
        "i64" => "int64_t",
        "u64" => "uint64_t",
        "usize" => "size_t",
        _ => panic!("add the C++ name of {rust} to this test"),
    };
    name.into()
}

fn claim(condition: &str, subject: &str) -> String {
    format!("static_assert({condition}, \"{subject} differs\");\n")
}

/// Claims that `declaration` matches the C++ type `pointer`, a pointer to a function.
fn signature(declaration: &Declaration, pointer: &str) -> String {
    let Declaration { name, arguments, result } = *declaration;
    let parts = format!("Parts<{pointer}>");
    let count = format!("{parts}::count == {}", arguments.len());
    let result = format!("fits<{}, {parts}::Result>()", spell(result));
    let mut claims = claim(&count, &format!("{name}: the argument count"));
    claims += &claim(&result, &format!("{name}: the result"));
    for (index, (ours, bytes)) in arguments.iter().enumerate() {
        let theirs = format!("{parts}::Argument<{index}>");
        let condition = format!("fits<{}, {theirs}>() && sizeof({theirs}) == {bytes}", spell(ours));
        claims += &claim(&condition, &format!("{name}: argument {index}"));
    }
    claims
}

fn runtime_signature(declaration: &Declaration) -> String {
    signature(declaration, &format!("decltype(&{})", declaration.name))
}

fn constant(&(name, value): &(&str, i64)) -> String {
    claim(&format!("static_cast<int64_t>({name}) == {value}"), name)
}

/// The compiler's complaints about `claims`, if it has any.
fn compile(claims: &str) -> Result<(), String> {
    let mut compiler = Command::new("g++")
        .args(["-std=c++20", "-fsyntax-only", "-w", "-x", "c++", "-", "-I"])
        .arg(wheel("torch_npu/include/third_party/acl/inc"))
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("cannot run g++");
    compiler.stdin.take().unwrap().write_all([RULES, claims].concat().as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

fn assert_holds(claims: &str) {
    compile(claims).unwrap_or_else(|complaints| panic!("{complaints}"));
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The statements that declare the operator library's types. The rest of their header needs
/// PyTorch.
fn operator_types() -> String {
    let path =
        wheel("torch_npu/include/third_party/op-plugin/op_plugin/utils/op_api_common_base.h");
    let header = std::fs::read_to_string(path).unwrap();
    let names = [
        "struct aclOpExecutor ",
        "struct aclTensor ",
        "(*_aclCreateTensor)",
        "(*_aclDestroyTensor)",
        "using OpApiFunc ",
    ];
    let statement = |name| {
        let found = header.find(name).unwrap_or_else(|| panic!("the header lacks {name}"));
        let start = header[..found].rfind('\n').unwrap();
        &header[start..=found + header[found..].find(';').unwrap()]
    };
    names.map(statement).concat()
}

#[test]
fn runtime_signatures_match_the_headers() {
    assert_holds(&Runtime::DECLARED.iter().map(runtime_signature).collect::<String>());
}

#[test]
fn constants_match_the_headers() {
    assert_holds(&CONSTANTS.iter().map(constant).collect::<String>());
}

#[test]
fn physical_memory_is_laid_out_as_in_the_headers() {
    fn size_of_field<T>(_: fn(PhysicalMemory) -> T) -> usize {
        size_of::<T>()
    }
    macro_rules! fields {
        ($($ours:ident: $theirs:literal),*) => {
            [$(($theirs, offset_of!(PhysicalMemory, $ours), size_of_field(|it| it.$ours))),*]
        };
    }
    let fields = fields! {
        handle_type: "handleType", allocation_type: "allocationType", attribute: "memAttr",
        location_id: "location.id", location_type: "location.type", reserved: "reserve"
    };
    let (size, alignment) = (size_of::<PhysicalMemory>(), align_of::<PhysicalMemory>());
    let mut claims = String::from("using Theirs = aclrtPhysicalMemProp;\n");
    claims += &claim(&format!("sizeof(Theirs) == {size}"), "the size");
    claims += &claim(&format!("alignof(Theirs) == {alignment}"), "the alignment");
    for (field, offset, size) in fields {
        claims += &claim(&format!("offsetof(Theirs, {field}) == {offset}"), field);
        claims += &claim(&format!("sizeof(Theirs{{}}.{field}) == {size}"), field);
    }
    assert_holds(&claims);
}

#[test]
fn the_runtime_exports_every_function() {
    let mut libraries = wheel("torch_npu.libs").read_dir().unwrap().map(Result::unwrap);
    let runtime = libraries.find(|it| it.file_name().to_string_lossy().starts_with("libacl_rt-"));
    let runtime = runtime.expect("libacl_rt is not unpacked").path();
    let symbols = output_of(Command::new("nm").args(["-D", "--defined-only"]).arg(runtime));
    let exported: Vec<_> =
        symbols.lines().filter_map(|line| line.split([' ', '@']).nth(2)).collect();
    for Declaration { name, .. } in Runtime::DECLARED {
        assert!(exported.contains(name), "libacl_rt lacks {name}");
    }
}

#[test]
fn tensor_and_launch_signatures_match_those_that_torch_npu_calls() {
    let tensors = Tensors::DECLARED
        .iter()
        .filter(|it| it.name.ends_with("Tensor"))
        .map(|it| signature(it, &format!("_{}", it.name)));
    let launches = Operators::DECLARED.iter().filter(|it| !it.name.ends_with("GetWorkspaceSize"));
    let claims: String = tensors.chain(launches.map(|it| signature(it, "OpApiFunc"))).collect();
    assert_holds(&(operator_types() + &claims));
}

#[test]
fn operators_have_the_names_that_torch_npu_looks_up() {
    let mut grep = Command::new("grep");
    grep.env("LC_ALL", "C").args(["-aoE", "acl(nn|Create|Destroy|Set)[[:alnum:]]+"]);
    let names = output_of(grep.arg(wheel("torch_npu/lib/libtorch_npu.so")));
    for Declaration { name, .. } in Tensors::DECLARED.iter().chain(Operators::DECLARED) {
        // torch-npu never calls this one in place, so only its sibling's name can be found.
        let name = name.replace("InplaceBitwiseOrTensor", "BitwiseOrTensor");
        // Nor does it call this one, which comes as a pair with `aclDestroyAclOpExecutor`.
        let name = name.replace("aclSetAclOpExecutorRepeatable", "aclDestroyAclOpExecutor");
        assert!(names.lines().any(|it| it == name), "torch-npu does not know {name}");
    }
}

#[test]
fn wrong_declarations_are_caught() {
    let wrong =
        |name, arguments, result| runtime_signature(&Declaration { name, arguments, result });
    let mistakes = [
        (wrong("aclrtFree", &[], "c_int"), "aclrtFree: the argument count"),
        (wrong("aclrtGetSocName", &[], "c_int"), "aclrtGetSocName: the result"),
        (wrong("aclrtSetDevice", &[("i64", 8)], "c_int"), "aclrtSetDevice: argument 0"),
        (wrong("aclrtResetDevice", &[("u32", 4)], "c_int"), "aclrtResetDevice: argument 0"),
        (wrong("aclrtFreeHost", &[("u64", 8)], "c_int"), "aclrtFreeHost: argument 0"),
        (wrong("aclrtCreateStream", &[("Handle", 8)], "c_int"), "aclrtCreateStream: argument 0"),
        (wrong("aclrtGetDevice", &[("*mut i64", 8)], "c_int"), "aclrtGetDevice: argument 0"),
        (wrong("aclInit", &[("*mut c_char", 8)], "c_int"), "aclInit: argument 0"),
        (constant(&("ACL_BF16", 26)), "ACL_BF16"),
    ];
    let claims: String = mistakes.iter().map(|(claims, _)| claims.as_str()).collect();
    let complaints = compile(&claims).unwrap_err();
    for (_, subject) in mistakes {
        let complaint = format!("static assertion failed: {subject} differs");
        assert!(complaints.contains(&complaint), "{subject} passed:\n{complaints}");
    }
}
