//! Compiling kernels with the NVRTC that PyTorch ships.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null;
use std::sync::LazyLock;

use bpb_engine::{Error, Result};
use libloading::os::unix::{Library, RTLD_LAZY};

use super::Program;

const HEADERS: [&str; 2] =
    [include_str!("../../kernels/prelude.h"), include_str!("../../kernels/batch.h")];
const LIBRARY_NAMES: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so.12"];

type GetSize = unsafe extern "C" fn(program: usize, bytes: &mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(program: usize, bytes: *mut u8) -> c_int;

/// The functions of `nvrtc.h` that are used. An `nvrtcProgram` is an address.
struct Nvrtc {
    create_program: unsafe extern "C" fn(
        &mut usize,
        *const c_char,
        *const c_char,
        c_int,
        usize,
        usize,
    ) -> c_int,
    compile_program: unsafe extern "C" fn(usize, c_int, *const *const c_char) -> c_int,
    destroy_program: unsafe extern "C" fn(&mut usize) -> c_int,
    get_log: (GetSize, GetBytes),
    get_cubin: (GetSize, GetBytes),
    _libraries: (Library, Option<Library>),
}

// SAFETY: loading NVRTC runs only its own initializers.
static NVRTC: LazyLock<Option<Nvrtc>> = LazyLock::new(|| unsafe { load_nvrtc() });

/// Prefers a copy that is already loaded: that is torch's, which is known to suit the driver.
unsafe fn load_nvrtc() -> Option<Nvrtc> {
    // SAFETY: the symbols have the types of `nvrtc.h`, and `dladdr` gives a path that lives as long
    // as the library.
    unsafe {
        let open =
            |flags| LIBRARY_NAMES.iter().find_map(|name| Library::open(Some(*name), flags).ok());
        let library = open(RTLD_LAZY | libc::RTLD_NOLOAD).or_else(|| open(RTLD_LAZY))?;
        let get_version = *library
            .get::<unsafe extern "C" fn(&mut c_int, &mut c_int) -> c_int>("nvrtcVersion")
            .ok()?;
        let mut major = 0;
        let mut minor = 0;
        get_version(&mut major, &mut minor);
        // NVRTC opens its builtins by name, and does not search its own directory for them.
        let mut info = std::mem::zeroed::<libc::Dl_info>();
        (libc::dladdr(get_version as *const c_void, &mut info) != 0).then_some(())?;
        let path = Path::new(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()));
        let builtins =
            Library::new(path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}")));
        Some(Nvrtc {
            create_program: *library.get("nvrtcCreateProgram").ok()?,
            compile_program: *library.get("nvrtcCompileProgram").ok()?,
            destroy_program: *library.get("nvrtcDestroyProgram").ok()?,
            get_log: (
                *library.get("nvrtcGetProgramLogSize").ok()?,
                *library.get("nvrtcGetProgramLog").ok()?,
            ),
            get_cubin: (
                *library.get("nvrtcGetCUBINSize").ok()?,
                *library.get("nvrtcGetCUBIN").ok()?,
            ),
            _libraries: (library, builtins.ok()),
        })
    }
}

pub(super) fn is_nvrtc_present() -> bool {
    NVRTC.is_some()
}

/// Compiles `program` to machine code for `compute_capability`, such as 90. It needs no GPU.
/// Returns the cubin, and the assembler's report of each kernel's registers and stack.
pub fn compile_cubin(program: &Program, compute_capability: u32) -> Result<(Vec<u8>, String)> {
    let create_error =
        |reason: String| Error::system("compile the GPU kernels")(std::io::Error::other(reason));
    let nvrtc = NVRTC.as_ref().ok_or_else(|| {
        let name = LIBRARY_NAMES[0];
        create_error(format!(
            "NVRTC is missing\n  help: add the directory of {name} to LD_LIBRARY_PATH"
        ))
    })?;
    let source = CString::new([&HEADERS, program.sources].concat().concat())
        .expect("the sources contain no NUL");
    let architecture =
        CString::new(format!("-arch=sm_{compute_capability}")).expect("the option contains no NUL");
    let options =
        [&architecture, c"-std=c++17", c"-default-device", c"--ptxas-options=-v"].map(CStr::as_ptr);
    let mut handle = 0;
    // SAFETY: `handle` is valid until it is destroyed, and each output has the size that NVRTC
    // gave.
    let (status, cubin, log) = unsafe {
        let status = (nvrtc.create_program)(&mut handle, source.as_ptr(), null(), 0, 0, 0);
        if status != 0 {
            return Err(create_error(format!("nvrtcResult {status}")));
        }
        let status = (nvrtc.compile_program)(handle, options.len() as c_int, options.as_ptr());
        let read_output = |(get_size, get_bytes): (GetSize, GetBytes)| {
            let mut length = 0;
            get_size(handle, &mut length);
            let mut bytes = vec![0; length];
            if length > 0 {
                get_bytes(handle, bytes.as_mut_ptr());
            }
            bytes
        };
        let outputs = (status, read_output(nvrtc.get_cubin), read_output(nvrtc.get_log));
        (nvrtc.destroy_program)(&mut handle);
        outputs
    };
    let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
    if status != 0 {
        return Err(create_error(format!("nvrtcResult {status}\n{log}")));
    }
    Ok((cubin, log))
}
