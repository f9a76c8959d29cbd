//! OpenSHMEM 1.6. A *PE* is a rank of the world. `shmem.h` builds the typed routines from the few
//! `symcoll_shmem_` functions here, and passes each routine's name to them for error messages.

mod collectives;
mod errors;
mod exit;
mod globals;
mod heap;
mod locks;
mod pe;
mod remote;
mod setup;
mod teams;
