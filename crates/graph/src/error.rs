/// Why a graph could not be built or run.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
#[non_exhaustive]
pub enum Error {
    /// Shapes, types or a step that do not fit together.
    Invalid(String),
    /// Valid work that this device cannot do.
    Unsupported(String),
    /// The device has too little memory.
    OutOfMemory(String),
    /// The device or its driver refused something.
    Device(String),
    /// The device was lost, or dropped submitted work. Opening it again may help.
    DeviceLost(String),
    /// A weight could not be read from its file.
    Io(String),
}

pub type Result<T> = std::result::Result<T, Error>;

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid(format!($($message)+)).into());
        }
    };
}
