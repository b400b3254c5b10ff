//! What the service thread does for a queue pair: it hears pleas, keeps deadlines and frees pages.
//!
//! A plea costs a system call and a thread switch, and is wasted on a program that polls anyway.
//! So when pleas come thick and the program is polling, the queue pair is marked as attended. The
//! peer then only rings the doorbell, and the thread checks on a timer that the polling goes on.

use super::{
    Pair,
    engine::{Engine, Phase},
};
use crate::provider::shm::{
    service::{Alarm, Task},
    sync::fence,
};
use std::{
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Relaxed, SeqCst},
    },
    time::{Duration, Instant},
};

/// How often an attended queue pair is checked on, which bounds the delay when polling stops.
const CHECK_INTERVAL: Duration = Duration::from_millis(2);
/// Rings that carry nothing for this long give back their pages.
const SHRINK_AFTER: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Attendance {
    alarm: Option<Alarm>,
    last_look: Option<Look>,
    attended: bool,
    /// When to look at the size of the rings, and their traffic when that was decided.
    shrinking: Option<(Instant, u64)>,
}

#[derive(Clone, Copy)]
struct Look {
    at: Instant,
    scans: u64,
    pleas: u64,
}

impl Pair {
    pub(in crate::provider::shm) fn hear_plea(&self) {
        let mut engine = self.engine.lock();
        let Some(look) = engine.look() else { return };
        let attendance = &mut engine.attendance;
        if !attendance.attended {
            let is_busy =
                |last: Look| look.at < last.at + CHECK_INTERVAL && look.scans != last.scans;
            attendance.attended = attendance.last_look.replace(look).is_some_and(is_busy);
        }
        engine.publish_attendance(look);
        engine.progress();
    }
}

impl Task for Pair {
    fn turn(self: Arc<Self>) {
        let mut engine = self.engine.lock();
        engine.cancel_alarm();
        if engine.phase == Phase::Ready {
            let is_polled = engine.check_attendance();
            engine.check_size();
            if !is_polled {
                engine.progress();
            }
        }
    }
}

impl Engine {
    /// Asks for a turn on the service thread no later than `at`.
    pub(super) fn wake_at(&mut self, at: Instant) {
        if self.attendance.alarm.is_none_or(|alarm| at < alarm.at) {
            self.cancel_alarm();
            let service = &self.queue.context.node.service;
            self.attendance.alarm = Some(service.schedule(at, self.this.clone()));
        }
    }

    pub(super) fn cancel_alarm(&mut self) {
        if let Some(alarm) = self.attendance.alarm.take() {
            self.queue.context.node.service.cancel(alarm);
        }
    }

    fn look(&self) -> Option<Look> {
        let peer = self.wire.as_ref()?.peer.outlet.control();
        Some(Look {
            at: Instant::now(),
            scans: self.queue.scans(),
            pleas: peer.progress.pleas.load(Acquire),
        })
    }

    /// Unless the queue pair is attended, the caller must make progress afterwards.
    fn publish_attendance(&mut self, look: Look) {
        let attended = self.attendance.attended;
        if let Some(outlet) = self.outlet() {
            let flags = &outlet.control().flags;
            flags.pleas_heard.store(look.pleas, Relaxed);
            flags.attended.store(attended.into(), Relaxed);
            fence(SeqCst);
        }
        if attended {
            self.wake_at(look.at + CHECK_INTERVAL);
        }
    }

    /// Says whether the queue pair is still attended, and so will get another turn soon.
    fn check_attendance(&mut self) -> bool {
        let Attendance {
            attended,
            last_look,
            ..
        } = self.attendance;
        let (true, Some(last), Some(look)) = (attended, last_look, self.look()) else {
            return false;
        };
        self.attendance.attended = look.scans != last.scans && look.pleas != last.pleas;
        self.attendance.last_look = Some(look);
        self.publish_attendance(look);
        self.attendance.attended
    }

    #[inline]
    pub(super) fn plan_shrinking(&mut self, traffic: u64) {
        if self.attendance.shrinking.is_none() {
            let at = Instant::now() + SHRINK_AFTER;
            self.attendance.shrinking = Some((at, traffic));
            self.wake_at(at);
        }
    }

    fn check_size(&mut self) {
        let (Some((at, traffic)), Some(wire)) = (self.attendance.shrinking, &mut self.wire) else {
            return;
        };
        if Instant::now() < at {
            return self.wake_at(at);
        }
        self.attendance.shrinking = None;
        let now = wire.traffic();
        if now != traffic {
            return self.plan_shrinking(now);
        }
        match wire.shrink() {
            Ok(()) if wire.is_swollen() && !wire.link.is_closed() => self.plan_shrinking(now),
            Ok(()) => {}
            Err(violation) => self.fail(violation.into()),
        }
    }
}
