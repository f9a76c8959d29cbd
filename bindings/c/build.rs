//! Gives the shared library the name under which `install` puts it.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libsymcoll.so.1");
    // Its threads and its exit hooks outlive a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
