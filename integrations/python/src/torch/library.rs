//! What the hooks call in PyTorch's own libraries. It is looked up at run time, so that the package
//! builds and loads without PyTorch and without a C++ compiler.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::OnceLock;

use libloading::Library;
use memory_core::{Error, ErrorKind, Result};

/// A `cudaStream_t`.
pub(super) type RawStream = *mut c_void;

/// `c10::SourceLocation`
#[repr(C)]
struct SourceLocation {
    function: *const c_char,
    file: *const c_char,
    line: u32,
}

/// libstdc++'s `std::string`. It may point into itself, so it must not move.
type CppString = [usize; 4];
type Destructor = unsafe extern "C" fn(*mut c_void);

/// Room for a `c10::Error`, which has about 150 bytes.
const EXCEPTION_BYTES: usize = 1024;

pub(super) struct Torch {
    current_stream: unsafe extern "C" fn(device: i32, out: &mut RawStream) -> i32,
    can_access_peer: unsafe extern "C" fn(out: &mut c_int, device: c_int, peer: c_int) -> c_int,
    new_string: unsafe extern "C-unwind" fn(*mut CppString, *const u8, usize, allocator: &u8),
    drop_string: unsafe extern "C" fn(*mut CppString),
    new_error: unsafe extern "C-unwind" fn(*mut c_void, SourceLocation, *mut CppString),
    allocate_exception: unsafe extern "C" fn(usize) -> *mut c_void,
    throw: unsafe extern "C-unwind" fn(*mut c_void, type_info: usize, Destructor) -> !,
    error_type: usize,
    out_of_memory_type: usize,
    _library: Library,
}

static TORCH: OnceLock<Torch> = OnceLock::new();

/// Looks the symbols up in the extension module `torch._C`, at `path`, and in what that links.
pub(super) fn load(path: &str) -> Result<()> {
    let found = Torch::find(path).map_err(|cause| {
        let cause = std::error::Error::source(&cause).unwrap_or(&cause);
        let detail = format!("this build of PyTorch is not supported: {cause}");
        Error::new(ErrorKind::Unsupported, "hook into PyTorch", detail)
    })?;
    TORCH.get_or_init(|| found);
    Ok(())
}

pub(super) fn torch() -> &'static Torch {
    TORCH.get().expect("a hook is handed out only after `load`")
}

/// Runs a hook that PyTorch lets fail, and throws its error as a C++ exception.
pub(super) fn or_throw<T>(hook: impl FnOnce() -> Result<T>) -> T {
    let outcome = catch_unwind(AssertUnwindSafe(hook));
    let panicked = |_| {
        Err(Error::new(
            ErrorKind::Unavailable,
            "allocate",
            "it panicked",
        ))
    };
    // Outside `catch_unwind`, which would abort on a foreign exception.
    (outcome.unwrap_or_else(panicked)).unwrap_or_else(|error| torch().throw(&error))
}

/// Runs a hook that PyTorch calls from a destructor, where an exception would end the process.
pub(super) fn never_throw(hook: impl FnOnce()) {
    // The panic's message has been printed, and the worst that follows is a leak.
    drop(catch_unwind(AssertUnwindSafe(hook)));
}

thread_local! {
    /// PyTorch's thread-local table of current streams has been made, and not yet destroyed.
    static HAS_STREAMS: Cell<bool> = const { Cell::new(false) };
    static THREAD_EXIT: ThreadExit = const { ThreadExit };
}

struct ThreadExit;

impl Drop for ThreadExit {
    fn drop(&mut self) {
        HAS_STREAMS.set(false);
    }
}

impl Torch {
    fn find(path: &str) -> Result<Self, libloading::Error> {
        const STRING: &str = "_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE";
        const NEW_ERROR: &str = "_ZN3c105ErrorC1ENS_14SourceLocationE\
                                 NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";
        // SAFETY: Python has loaded the library already, so no initialiser runs. The C functions
        // have these types in their headers, and a C++ name spells out its function's arguments.
        unsafe {
            let library = Library::new(path)?;
            Ok(Self {
                current_stream: *library.get("aoti_torch_get_current_cuda_stream")?,
                can_access_peer: *library.get("cudaDeviceCanAccessPeer")?,
                new_string: *library.get(format!("{STRING}C1EPKcmRKS3_"))?,
                drop_string: *library.get(format!("{STRING}D1Ev"))?,
                new_error: *library.get(NEW_ERROR)?,
                allocate_exception: *library.get("__cxa_allocate_exception")?,
                throw: *library.get("__cxa_throw")?,
                error_type: *library.get("_ZTIN3c105ErrorE")?,
                out_of_memory_type: *library.get("_ZTIN3c1016OutOfMemoryErrorE")?,
                _library: library,
            })
        }
    }

    /// The calling thread's current stream on `device`.
    pub(super) fn current_stream(&self, device: u32) -> Option<RawStream> {
        let mut stream = ptr::null_mut();
        // SAFETY: it writes one pointer, and turns PyTorch's exceptions into a status.
        (unsafe { (self.current_stream)(device as i32, &mut stream) } == 0).then_some(stream)
    }

    /// Lets this thread use [`current_stream_in_free`](Self::current_stream_in_free).
    pub(super) fn note_thread(&self, device: u32) {
        // Thread-locals are destroyed in the reverse order of their first use, so ours goes first.
        if !HAS_STREAMS.get() && self.current_stream(device).is_some() {
            HAS_STREAMS.set(THREAD_EXIT.try_with(|_| ()).is_ok());
        }
    }

    /// Like `current_stream`, for a free, which may come from a static or thread-local destructor
    /// after PyTorch has destroyed the thread's table. `None` then, and before `note_thread`.
    pub(super) fn current_stream_in_free(&self, device: u32) -> Option<RawStream> {
        HAS_STREAMS.get().then(|| self.current_stream(device))?
    }

    /// Asks without making a context on either device.
    pub(super) fn can_access_peer(&self, device: u32, peer: u32) -> bool {
        let mut can = 0;
        // SAFETY: it writes one integer.
        unsafe { (self.can_access_peer)(&mut can, device as c_int, peer as c_int) == 0 && can != 0 }
    }

    /// Does what `throw c10::Error(..)` does. For a lack of memory the type is `OutOfMemoryError`,
    /// which programs catch to try a smaller batch, and PyTorch itself to try a smaller workspace.
    fn throw(&self, error: &Error) -> ! {
        let message = format!("hetmem: {error}");
        let type_info = match error.kind() {
            ErrorKind::OutOfMemory => self.out_of_memory_type,
            _ => self.error_type,
        };
        let location = SourceLocation {
            function: c"allocator".as_ptr(),
            file: c"hetmem".as_ptr(),
            line: 0,
        };
        let mut storage = CppString::default();
        let string = &raw mut storage;
        // SAFETY: this follows the Itanium C++ ABI. A string is passed by address and destroyed by
        // the caller. `OutOfMemoryError` adds no member to `Error`, so one object serves as either.
        // The first virtual function of a `std::exception` is its destructor. Every frame from here
        // up to PyTorch's allows unwinding.
        unsafe {
            (self.new_string)(string, message.as_ptr(), message.len(), &0);
            let exception = (self.allocate_exception)(EXCEPTION_BYTES);
            (self.new_error)(exception, location, string);
            (self.drop_string)(string);
            let destructor = **exception.cast::<*const Destructor>();
            (self.throw)(exception, type_info, destructor)
        }
    }
}
