//! The parts of libfabric's headers that are used. Each struct is declared up to the last field
//! that is needed, and a test compares every offset and constant with the real headers.
#![expect(missing_docs, reason = "libfabric's names, which its manual describes")]

use std::ffi::{c_char, c_int, c_void};

/// A pointer that is never followed here.
pub type Opaque = *mut c_void;

macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {
        $(#[repr(C)] pub struct $name { $(pub $field: $type),* })*

        /// Each field's struct, name, offset and size.
        pub const FIELDS: &[(&str, &str, usize, usize)] =
            &[$($((stringify!($name), stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*),*];
    };
}

structs! {
    fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32, src_addrlen: usize, dest_addrlen: usize,
        src_addr: Opaque, dest_addr: Opaque, handle: Opaque, tx_attr: Opaque, rx_attr: Opaque,
        ep_attr: *mut fi_ep_attr, domain_attr: *mut fi_domain_attr, fabric_attr: *mut fi_fabric_attr
    }
    fi_ep_attr { r#type: c_int, protocol: u32, protocol_version: u32, max_msg_size: usize }
    fi_domain_attr {
        domain: Opaque, name: *mut c_char, threading: c_int, control_progress: c_int, data_progress: c_int,
        resource_mgmt: c_int, av_type: c_int, mr_mode: c_int
    }
    fi_fabric_attr { fabric: Opaque, name: *mut c_char, prov_name: *mut c_char }

    fid { fclass: usize, context: Opaque, ops: *const fi_ops }
    fi_ops {
        size: usize,
        close: unsafe extern "C" fn(*mut fid) -> c_int,
        bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut fid, c_int, Opaque) -> c_int
    }

    fid_fabric { fid: fid, ops: *const fi_ops_fabric }
    fi_ops_fabric {
        size: usize,
        domain: unsafe extern "C" fn(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, Opaque) -> c_int,
        passive_ep: Opaque,
        eq_open: Opaque,
        wait_open: unsafe extern "C" fn(*mut fid_fabric, *mut fi_wait_attr, *mut *mut fid_wait) -> c_int
    }

    fid_domain { fid: fid, ops: *const fi_ops_domain }
    fi_ops_domain {
        size: usize,
        av_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_av_attr, *mut *mut fid_av, Opaque) -> c_int,
        cq_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_cq_attr, *mut *mut fid_cq, Opaque) -> c_int,
        endpoint: unsafe extern "C" fn(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, Opaque) -> c_int
    }

    fi_av_attr { r#type: c_int, rx_ctx_bits: c_int, count: usize, ep_per_node: usize, name: Opaque, map_addr: Opaque, flags: u64 }
    fid_av { fid: fid, ops: *const fi_ops_av }
    fi_ops_av { size: usize, insert: unsafe extern "C" fn(*mut fid_av, *const c_void, usize, *mut u64, u64, Opaque) -> c_int }

    fi_cq_attr { size: usize, flags: u64, format: c_int, wait_obj: c_int, signaling_vector: c_int, wait_cond: c_int, wait_set: *mut fid_wait }
    fid_cq { fid: fid, ops: *const fi_ops_cq }
    fi_ops_cq {
        size: usize,
        read: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_msg_entry, usize) -> isize,
        readfrom: Opaque,
        readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize
    }
    fi_cq_msg_entry { op_context: usize, flags: u64, len: usize }
    fi_cq_err_entry {
        op_context: usize, flags: u64, len: usize, buf: Opaque, data: u64, tag: u64, olen: usize, err: c_int,
        prov_errno: c_int, err_data: Opaque, err_data_size: usize
    }

    fi_wait_attr { wait_obj: c_int, flags: u64 }
    fid_wait { fid: fid, ops: *const fi_ops_wait }
    fi_ops_wait { size: usize, wait: unsafe extern "C" fn(*mut fid_wait, c_int) -> c_int }

    fid_ep { fid: fid, ops: Opaque, cm: *const fi_ops_cm, msg: Opaque, rma: Opaque, tagged: *const fi_ops_tagged }
    fi_ops_cm { size: usize, setname: Opaque, getname: unsafe extern "C" fn(*mut fid, *mut u8, *mut usize) -> c_int }
    fi_ops_tagged {
        size: usize,
        recv: unsafe extern "C" fn(*mut fid_ep, *mut u8, usize, Opaque, u64, u64, u64, usize) -> isize,
        recvv: Opaque,
        recvmsg: Opaque,
        send: unsafe extern "C" fn(*mut fid_ep, *const u8, usize, Opaque, u64, u64, usize) -> isize
    }
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        /// Each constant's name and value.
        pub const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

constants! {
    FI_TAGGED: u64 = 1 << 3;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_NUMERICHOST: u64 = 1 << 55;
    FI_SOURCE: u64 = 1 << 57;
    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;
    FI_EP_RDM: c_int = 3;
    FI_THREAD_DOMAIN: c_int = 3;
    FI_PROGRESS_MANUAL: c_int = 2;
    FI_RM_ENABLED: c_int = 2;
    FI_AV_TABLE: c_int = 2;
    FI_WAIT_NONE: c_int = 0;
    FI_WAIT_SET: c_int = 2;
    FI_WAIT_FD: c_int = 3;
    FI_CQ_FORMAT_MSG: c_int = 2;
    FI_GETWAIT: c_int = 5;
    FI_ENABLE: c_int = 6;
    FI_PROTO_XNET: u32 = 25;
    FI_EAGAIN: isize = 11;
    FI_ETIMEDOUT: c_int = 110;
    FI_EAVAIL: isize = 259;
}
