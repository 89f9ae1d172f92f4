//! The entry points that CUDA and HIP have in the same shape, written once and exported under
//! both names. What differs is in `cuda` and `hip`.

pub(crate) mod abi;
mod device;
mod memory;
mod paging;
mod stream;

/// Exports one function for each name given. `$driver` is the driver of that name's vendor,
/// locked and started.
macro_rules! entry_points {
    ($($(#[$doc:meta])* fn $($name:ident)|+ ($($arguments:tt)*) |$driver:ident| $body:block)*) => {
        $($crate::alike::entry_points!(@each [$($name)+] ($($arguments)*) $driver $body);)*
    };
    (@each [$($name:ident)+] $arguments:tt $driver:ident $body:block) => {
        $($crate::alike::entry_points!(@one $name $arguments $driver $body);)+
    };
    (@one $name:ident ($($argument:ident: $type:ty),* $(,)?) $driver:ident $body:block) => {
        #[allow(unsafe_code, non_snake_case)]
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            $crate::call::enter(stringify!($name), |$driver| $body)
        }
    };
}
pub(crate) use entry_points;
