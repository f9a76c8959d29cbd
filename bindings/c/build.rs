//! Gives the shared library the name under which `install` puts it.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libsymcoll.so.0");
}
