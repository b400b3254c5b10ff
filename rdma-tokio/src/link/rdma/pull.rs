//! READs the messages that the peer offers, each straight into the buffer that its receiver gets.

use super::Session;
use crate::{
    Error, Result,
    adapter::Adapter,
    protocol::{Fault, TransferId, Verb, recycler},
};
use rdma_core::{Access, MemoryRegion};
use tokio::runtime::RuntimeFlavor;

/// A copy is a sixth faster between addresses that lie alike in their cache lines.
const LINE: usize = 64;

/// A message on its way in.
struct Incoming {
    /// Declared first, so that the device lets go before the bytes are freed.
    region: MemoryRegion,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Pull(Option<TransferId>);

impl Pull {
    /// Whether [`advance`](Self::advance) has anything to do.
    #[inline]
    pub fn is_due(&self, session: &Session) -> bool {
        match self.0 {
            Some(id) => session.transfers.has_finished(id),
            None => session.next_offer().is_some(),
        }
    }

    /// Hands a message that has been read to the session.
    pub fn finish(&mut self, session: &mut Session) -> Result<()> {
        let finished = self.0.take_if(|id| session.transfers.has_finished(*id));
        let memory = finished.and_then(|id| session.transfers.collect(id));
        if let Some(Incoming { region, mut bytes }) =
            memory.and_then(|memory| Some(*memory.downcast().ok()?))
        {
            let (padding, length) = (bytes.len(), region.size());
            if let Err(error) = region.deregister() {
                std::mem::forget(bytes);
                return Err(error.into());
            }
            // SAFETY: the READs have filled all that was registered, which follows the padding.
            unsafe { bytes.set_len(padding + length) };
            session.handle_pulled(recycler::freeze(bytes).slice(padding..));
        }
        Ok(())
    }

    /// Finishes one message, and starts on the next. Says whether that is left for another turn, as
    /// it is on one thread unless it `may_start` and has finished none. By then the receiver has
    /// often dropped the last, whose buffer is still cached.
    #[inline(never)]
    pub fn advance(
        &mut self,
        session: &mut Session,
        adapter: &Adapter,
        may_start: bool,
    ) -> Result<bool> {
        // A turn wakes the driver, which would wait for this task while other workers were free.
        let can_put_off =
            adapter.blocking.runtime().runtime_flavor() == RuntimeFlavor::CurrentThread;
        let is_put_off = can_put_off && (self.0.is_some() || !may_start);
        self.finish(session)?;
        if self.0.is_none() && !is_put_off {
            self.start(session, adapter)?;
        }
        Ok(self.is_due(session))
    }

    fn start(&mut self, session: &mut Session, adapter: &Adapter) -> Result<()> {
        let Some(offer) = session.next_offer() else {
            return Ok(());
        };
        let (length, mut bytes) = (offer.length, recycler::take(offer.length + LINE));
        (bytes.try_reserve_exact(length + LINE))
            .map_err(|_| Error::from(Fault::OutOfMemory { length }))?;
        let padding = (offer.address() as usize).wrapping_sub(bytes.as_ptr().addr()) % LINE;
        bytes.resize(padding, 0);
        // SAFETY: `Incoming` keeps the vector, untouched, until it has been deregistered.
        let region = unsafe {
            MemoryRegion::borrow(
                &adapter.domain,
                bytes.spare_capacity_mut().as_mut_ptr().cast(),
                length,
                Access::LOCAL_WRITE,
            )
        }?;
        let pieces = offer
            .pieces(region.as_ptr().addr() as u64, region.local_key())
            .collect();
        let id = *self.0.insert(session.transfers.open(Verb::Read));
        session
            .transfers
            .start(id, pieces, Box::new(Incoming { region, bytes }));
        Ok(())
    }

    /// Gives up a message that will never be whole.
    pub fn abandon(&mut self, session: &mut Session) {
        self.0
            .take()
            .into_iter()
            .for_each(|id| session.transfers.abandon(id));
    }
}
