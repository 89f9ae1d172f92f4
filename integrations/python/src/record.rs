//! Read-only classes that only carry figures.

/// Declares a class with a getter for each field, equality and a `repr`. With `from`, it is made
/// from the fields of the same names in a Rust type.
macro_rules! record {
    ($(#[$doc:meta])* $name:ident from $source:ty { $($field:ident: $kind:ty,)* }) => {
        $crate::record::record!($(#[$doc])* $name { $($field: $kind,)* });

        impl From<$source> for $name {
            fn from(source: $source) -> Self {
                Self { $($field: source.$field,)* }
            }
        }
    };
    ($(#[$doc:meta])* $name:ident { $($field:ident: $kind:ty,)* }) => {
        $(#[$doc])*
        #[pyclass(module = "hetmem", frozen, get_all, eq)]
        #[derive(Clone, Default, PartialEq)]
        pub(crate) struct $name {
            $($field: $kind,)*
        }

        #[pymethods]
        impl $name {
            fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
                let show = |field| Ok(format!("{field}={}", this.getattr(field)?.repr()?));
                let fields = [$(stringify!($field)),*].into_iter().map(show);
                let fields = fields.collect::<PyResult<Vec<_>>>()?.join(", ");
                Ok(format!("{}({fields})", stringify!($name)))
            }
        }
    };
}

pub(crate) use record;
