//! What the device needs of the kernel.

mod event_loop;
mod event_queue;
mod mapping;
pub mod socket;

pub use event_loop::{EventLoop, Task, Timer};
pub use event_queue::{EventQueue, event_fd, signal};
pub use mapping::{Mapping, check_file_size, file_size_limit};
pub use socket::Received;
