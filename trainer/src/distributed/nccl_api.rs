//! Resolves NCCL's functions in the copy of the library that libtorch has loaded.
//!
//! The types and constants are cudarc's. Its loader is not used: it never tries `libnccl.so.2`,
//! the only name that torch installs, and would load another copy of NCCL or panic.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};

use anyhow::{Context, Result, bail};
use cudarc::nccl::sys::{
    self, cudaStream_t, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};
use libloading::os::unix::Library;
use tch::{Kind, Tensor};

/// Declares [`NcclApi`]. A signature that differs from cudarc's binding does not compile.
macro_rules! declare_api {
    ($($field:ident = $symbol:ident($($parameter:ty),*) -> $result:ty;)*) => {
        /// Pointers to NCCL's functions.
        #[derive(Clone, Copy)]
        pub struct NcclApi {
            $(pub(super) $field: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        $(const _: unsafe fn($($parameter),*) -> $result = sys::$symbol;)*

        impl NcclApi {
            /// Resolves the functions in this process. Fails if libtorch has not loaded NCCL.
            pub fn load() -> Result<Self> {
                let library = Library::this();
                let message = "this libtorch has not loaded NCCL";
                // SAFETY: the signatures are checked above, and libtorch keeps the library loaded.
                unsafe {
                    Ok(Self { $($field: *library.get(stringify!($symbol)).context(message)?,)* })
                }
            }
        }
    };
}

declare_api! {
    get_error_string = ncclGetErrorString(ncclResult_t) -> *const c_char;
    get_unique_id = ncclGetUniqueId(*mut ncclUniqueId) -> ncclResult_t;
    init_rank = ncclCommInitRank(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> ncclResult_t;
    abort = ncclCommAbort(ncclComm_t) -> ncclResult_t;
    get_async_error = ncclCommGetAsyncError(ncclComm_t, *mut ncclResult_t) -> ncclResult_t;
    all_reduce = ncclAllReduce(
        *const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t
    ) -> ncclResult_t;
    send = ncclSend(
        *const c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t
    ) -> ncclResult_t;
    receive = ncclRecv(
        *mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t
    ) -> ncclResult_t;
    start_group = ncclGroupStart() -> ncclResult_t;
    end_group = ncclGroupEnd() -> ncclResult_t;
}

impl NcclApi {
    /// Fails with NCCL's description of `result`, unless it is `ncclSuccess`.
    pub(super) fn check_result(&self, result: ncclResult_t) -> Result<()> {
        if result != ncclResult_t::ncclSuccess {
            // SAFETY: `ncclGetErrorString` returns a static string for any result code.
            let cause =
                unsafe { CStr::from_ptr((self.get_error_string)(result)) }.to_string_lossy();
            bail!(
                "NCCL failed: {cause}\n  help: set NCCL_DEBUG=WARN for details, or pass --exchange quic"
            );
        }
        Ok(())
    }

    /// Creates an `ncclUniqueId`. One rank calls this and broadcasts the result.
    pub fn create_unique_id(&self) -> Result<Vec<u8>> {
        let mut id = ncclUniqueId { internal: [0; _] };
        // SAFETY: `id` is a writable `ncclUniqueId`.
        self.check_result(unsafe { (self.get_unique_id)(&mut id) })?;
        Ok(bytemuck::cast_slice(&id.internal).to_vec())
    }
}

/// Returns the NCCL type of `tensor`'s elements.
pub fn get_data_type(tensor: &Tensor) -> Result<ncclDataType_t> {
    match tensor.kind() {
        Kind::Float => Ok(ncclDataType_t::ncclFloat32),
        Kind::Double => Ok(ncclDataType_t::ncclFloat64),
        kind => bail!("cannot exchange a tensor of type {kind:?}, expected Float or Double"),
    }
}
