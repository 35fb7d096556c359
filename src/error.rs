use std::fmt;

use pewter_runtime::{Error, ErrorKind};

pub(crate) fn invalid(message: impl fmt::Display) -> Error {
    pewter_runtime::error(ErrorKind::InvalidInput, message)
}

pub(crate) fn from_engine(error: pewter_engine::Error) -> Error {
    use pewter_engine::Error::*;
    use pewter_engine::{DeviceError, HubError};
    let kind = match error {
        Cancelled | Hub(HubError::Cancelled) => ErrorKind::Cancelled,
        Hub(_) | Files(_) | Text(_) | Template(_) => ErrorKind::Model,
        Device(DeviceError::OutOfMemory(_)) | Step { cause: DeviceError::OutOfMemory(_), .. } => {
            ErrorKind::OutOfMemory
        }
        Device(DeviceError::DeviceLost(_)) | Step { cause: DeviceError::DeviceLost(_), .. } => {
            ErrorKind::DeviceLost
        }
        Device(_) | Step { .. } | NotFinite { .. } | Poisoned => ErrorKind::Device,
        Unavailable(_) => ErrorKind::OutOfMemory,
        Invalid(_) => ErrorKind::InvalidInput,
        ContextExceeded { .. } => ErrorKind::ContextExceeded,
    };
    pewter_runtime::error(kind, error)
}
