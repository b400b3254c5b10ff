//! The device under test, and ways to wait for it.

mod end;
mod handshake;

pub use {end::*, handshake::*, rdma_core::*, std::io::ErrorKind};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::{
    env,
    fmt::Debug,
    os::fd::AsFd,
    process::Command,
    thread,
    time::{Duration, Instant},
};

/// Long enough for an emulated machine on a busy host.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn device() -> Device {
    Device::open(&env::var("RDMA_TEST_DEVICE").unwrap_or("shm".into())).unwrap()
}

/// The virtual machine's second device, which has a smaller MTU; elsewhere the same device again.
pub fn far_device() -> Device {
    match env::var_os("RDMA_TEST_VM") {
        Some(_) => Device::open(&device().name().replace('0', "1")).unwrap(),
        None => device(),
    }
}

pub fn is_iwarp(device: &Device) -> bool {
    device.attributes().transport == Transport::Iwarp
}

/// Asks until there is an answer.
#[track_caller]
pub fn eventually<T>(what: &str, mut ask: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        if let Some(answer) = ask() {
            return answer;
        }
        thread::sleep(Duration::from_micros(200));
    }
    panic!("timed out waiting for {what}");
}

pub fn is_readable(source: impl AsFd, wait: Duration) -> bool {
    let mut descriptors = [PollFd::new(source.as_fd(), PollFlags::POLLIN)];
    loop {
        match poll(&mut descriptors, PollTimeout::try_from(wait).unwrap()) {
            Err(nix::errno::Errno::EINTR) => continue,
            ready => return ready.unwrap() > 0,
        }
    }
}

/// Sleeps on the descriptor before each attempt, so an event that does not wake it fails the test.
#[track_caller]
pub fn when_readable<T>(source: impl AsFd, what: &str, mut take: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline && is_readable(&source, PATIENCE) {
        if let Some(event) = take() {
            return event;
        }
    }
    panic!("timed out waiting for {what}");
}

#[track_caller]
pub fn await_device_event(device: &Device, wanted: DeviceEvent) {
    when_readable(device, &format!("{wanted:?}"), || {
        device
            .next_event()
            .unwrap()
            .filter(|event| *event == wanted)
    });
}

#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T>, kind: ErrorKind) -> String {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    error.to_string()
}

/// Checks that a call succeeds if the device claims the feature, and else is `Unsupported`.
#[track_caller]
pub fn assert_supported<T>(outcome: Result<T>, claimed: bool) {
    let expected = (!claimed).then_some(ErrorKind::Unsupported);
    let error = outcome.err();
    assert_eq!(error.as_ref().map(Error::kind), expected, "{error:?}");
}

/// Checks that a post took nothing.
#[track_caller]
pub fn assert_refused(outcome: Result<(), PostError>, kind: ErrorKind) {
    let refusal = outcome.unwrap_err();
    assert_eq!(
        (refusal.accepted, refusal.error.kind()),
        (0, kind),
        "{refusal}"
    );
}

/// Bytes that differ with `seed` and do not repeat at any power of two.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    (0..length as u64)
        .map(|index| ((index + seed * 7) % 251) as u8 + 1)
        .collect()
}

/// The argument that [`child`] gave this process.
pub fn child_argument() -> Option<String> {
    env::var("RDMA_TEST_CHILD").ok()
}

/// A command that runs the calling test again, alone in a new process.
pub fn child(argument: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([
        "--include-ignored",
        "--exact",
        thread::current().name().unwrap(),
    ]);
    command.env("RDMA_TEST_CHILD", argument);
    command
}

/// For a test that counts or changes something that belongs to the whole process.
pub fn in_own_process(test: impl FnOnce()) {
    if child_argument().is_some() {
        return test();
    }
    let output = child("alone").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && report.contains("1 passed"),
        "{report}"
    );
}
