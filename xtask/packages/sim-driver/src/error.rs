//! The error codes. CUDA and HIP give these the same numbers; `test-abi` checks every row.

use std::ffi::c_char;

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

macro_rules! errors {
    ($($variant:ident = $code:literal, $cuda:ident, $hip:ident, $text:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Error { $($variant = $code,)* }

        impl Error {
            pub(crate) fn from_code(code: i32) -> Option<Self> {
                [$(Self::$variant),*].into_iter().find(|&error| error as i32 == code)
            }
        }

        /// CUDA's name, HIP's name and the description of a code, as C strings.
        pub(crate) fn describe(code: i32) -> Option<[*const c_char; 3]> {
            let texts = match code {
                0 => ["CUDA_SUCCESS\0", "hipSuccess\0", "no error\0"],
                $(_ if code == Error::$variant as i32 => [
                    concat!(stringify!($cuda), "\0"),
                    concat!(stringify!($hip), "\0"),
                    concat!($text, "\0"),
                ],)*
                _ => return None,
            };
            Some(texts.map(|text| text.as_ptr().cast()))
        }
    };
}

// `none` stands where a vendor has no such code.
errors! {
    InvalidValue = 1, CUDA_ERROR_INVALID_VALUE, hipErrorInvalidValue, "invalid argument";
    OutOfMemory = 2, CUDA_ERROR_OUT_OF_MEMORY, hipErrorOutOfMemory, "out of memory";
    NotInitialized = 3, CUDA_ERROR_NOT_INITIALIZED, hipErrorNotInitialized, "initialization error";
    Deinitialized = 4, CUDA_ERROR_DEINITIALIZED, hipErrorDeinitialized, "driver shutting down";
    Direction = 21, none, hipErrorInvalidMemcpyDirection, "invalid copy direction";
    StubLibrary = 34, CUDA_ERROR_STUB_LIBRARY, none, "the driver is a stub library";
    NoDevice = 100, CUDA_ERROR_NO_DEVICE, hipErrorNoDevice, "no device is detected";
    InvalidDevice = 101, CUDA_ERROR_INVALID_DEVICE, hipErrorInvalidDevice, "invalid device ordinal";
    InvalidContext = 201, CUDA_ERROR_INVALID_CONTEXT, hipErrorInvalidContext, "invalid device context";
    MapFailed = 205, CUDA_ERROR_MAP_FAILED, hipErrorMapFailed, "mapping failed";
    PeerUnsupported = 217, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, hipErrorPeerAccessUnsupported, "peer access is not supported";
    Nvlink = 220, CUDA_ERROR_NVLINK_UNCORRECTABLE, none, "uncorrectable NVLink error";
    InvalidHandle = 400, CUDA_ERROR_INVALID_HANDLE, hipErrorInvalidHandle, "invalid resource handle";
    IllegalState = 401, CUDA_ERROR_ILLEGAL_STATE, hipErrorIllegalState, "not possible in the present state";
    NotFound = 500, CUDA_ERROR_NOT_FOUND, hipErrorNotFound, "named symbol not found";
    NotReady = 600, CUDA_ERROR_NOT_READY, hipErrorNotReady, "device not ready";
    PeerEnabled = 704, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, hipErrorPeerAccessAlreadyEnabled, "peer access is already enabled";
    ContextDestroyed = 709, CUDA_ERROR_CONTEXT_IS_DESTROYED, hipErrorContextIsDestroyed, "context is destroyed";
    AlreadyRegistered = 712, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, hipErrorHostMemoryAlreadyRegistered, "the range is already registered";
    NotRegistered = 713, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, hipErrorHostMemoryNotRegistered, "the range is not registered";
    LaunchFailed = 719, CUDA_ERROR_LAUNCH_FAILED, hipErrorLaunchFailure, "unspecified launch failure";
    NotPermitted = 800, CUDA_ERROR_NOT_PERMITTED, none, "operation not permitted";
    NotSupported = 801, CUDA_ERROR_NOT_SUPPORTED, hipErrorNotSupported, "operation not supported";
    CaptureUnsupported = 900, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, hipErrorStreamCaptureUnsupported, "not permitted during capture";
    CaptureInvalidated = 901, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, hipErrorStreamCaptureInvalidated, "an earlier error spoiled the capture";
    CaptureMerge = 902, CUDA_ERROR_STREAM_CAPTURE_MERGE, hipErrorStreamCaptureMerge, "two captures would merge";
    CaptureUnmatched = 903, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, hipErrorStreamCaptureUnmatched, "the capture began on another stream";
    CaptureUnjoined = 904, CUDA_ERROR_STREAM_CAPTURE_UNJOINED, hipErrorStreamCaptureUnjoined, "the capture has unjoined work";
    CaptureIsolation = 905, CUDA_ERROR_STREAM_CAPTURE_ISOLATION, hipErrorStreamCaptureIsolation, "dependency on uncaptured work";
    CaptureImplicit = 906, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, hipErrorStreamCaptureImplicit, "the legacy stream would depend on a capture";
    CapturedEvent = 907, CUDA_ERROR_CAPTURED_EVENT, hipErrorCapturedEvent, "the event was recorded in a capture";
    CaptureWrongThread = 908, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, hipErrorStreamCaptureWrongThread, "the capture began on another thread";
    ExternalDevice = 911, CUDA_ERROR_EXTERNAL_DEVICE, none, "an external device has failed";
    Unknown = 999, CUDA_ERROR_UNKNOWN, hipErrorUnknown, "unknown error";
}

/// Fails with `InvalidValue` unless `condition` holds.
pub(crate) fn require(condition: bool) -> Result {
    if condition {
        Ok(())
    } else {
        Err(Error::InvalidValue)
    }
}

/// Fails with `NotSupported` unless the machine has the feature.
pub(crate) fn supported(feature: bool) -> Result {
    if feature {
        Ok(())
    } else {
        Err(Error::NotSupported)
    }
}
