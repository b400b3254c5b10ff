//! A wire that only writes down the frames, for tests and for the fuzzer.

use super::{Body, Carriage, Memory, Piece, Position, Session, Shortage, Staged, Verb, Wire};
use bytes::Bytes;
use rdma_core::RemoteAddress;
use std::convert::Infallible;

/// Headers and bodies.
pub(super) type Frames = Vec<(u32, Vec<u8>)>;

struct Recorder {
    frames: Frames,
    longest: usize,
}

/// Gives the frames that are due, with send buffers of `longest` bytes. None of them completes.
pub(super) fn record(session: &mut Session<()>, longest: usize) -> Frames {
    let mut recorder = Recorder {
        frames: Vec::new(),
        longest,
    };
    let Ok(_) = session.transmit(&mut recorder, false);
    recorder.frames
}

/// Gives the frame of `message`, if that can go at once.
#[cfg(test)]
pub(super) fn record_borrowed(session: &mut Session<()>, message: &[u8]) -> Option<(u32, Vec<u8>)> {
    let mut recorder = Recorder {
        frames: Vec::new(),
        longest: usize::MAX,
    };
    let Ok(was_posted) = session.transmit_borrowed(&mut recorder, message);
    assert_eq!(recorder.frames.len(), usize::from(was_posted));
    recorder.frames.pop()
}

impl Wire for Recorder {
    type Held = ();
    type Error = Infallible;

    fn stage_data(
        &mut self,
        _: Position,
        header: u32,
        body: Body<'_>,
    ) -> Result<Staged<()>, Shortage> {
        if body.frame.length > self.longest {
            return Err(Shortage::Large);
        }
        let mut bytes = Vec::from_iter(body.frame.announced.into_iter().flat_map(u32::to_be_bytes));
        let prefix = bytes.len();
        body.copy_to(&mut bytes);
        assert_eq!(bytes.len(), prefix + body.frame.length);
        self.frames.push((header, bytes));
        Ok(Staged {
            length: body.frame.length,
            carriage: Carriage::Copied,
            ..Staged::EMPTY
        })
    }

    fn open_to_peer(&mut self, _: &Bytes) -> Option<(RemoteAddress, ())> {
        Some(Default::default())
    }

    fn stage_control(&mut self, _: u64, header: u32, body: &[u8]) {
        self.frames.push((header, body.to_vec()));
    }

    fn stage_piece(&mut self, _: Position, _: Verb, piece: Piece) -> Result<Staged<()>, Shortage> {
        Ok(Staged {
            length: piece.length,
            ..Staged::EMPTY
        })
    }

    fn signal(&mut self) {}

    fn is_full(&self) -> bool {
        false
    }

    fn post(&mut self) -> Result<(), Infallible> {
        Ok(())
    }

    fn post_bind(&mut self, _: u64, _: &Memory) -> Result<(), Infallible> {
        Ok(())
    }
}
