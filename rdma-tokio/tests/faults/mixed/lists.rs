//! The operations on regions.

use super::lane::{Lane, cancel};
use crate::support::*;
use rdma_tokio::Region;

impl Lane {
    /// Ranges within `size` bytes, of which some follow the one before, each with a page for it.
    async fn list(&mut self, size: usize) -> Vec<(u64, Region)> {
        let (mut ranges, mut next) = (Vec::new(), 0);
        for _ in 0..self.length(times(100, 24)) {
            let length = self.length(size.min(times(100_000, 10_000)));
            if self.random.bool() || next + length > size {
                next = self.random.usize(..=size - length);
            }
            ranges.push((next as u64, length));
            next += length;
        }
        let total = ranges.iter().map(|(_, length)| length).sum();
        let mut pool = self.endpoints[0].region(total).await.unwrap();
        let entry = |(offset, length)| (offset, pool.split_to(length));
        ranges.into_iter().map(entry).collect()
    }

    /// As [`change`](Self::change), for a list.
    async fn changes(&mut self) -> Vec<(u64, Region)> {
        let mut list = self.list(self.memory.len()).await;
        for (offset, page) in &mut list {
            let data = pattern(page.len(), self.random.usize(..251));
            page.copy_from_slice(&data);
            self.memory[*offset as usize..][..data.len()].copy_from_slice(&data);
        }
        list
    }

    pub async fn read_list(&mut self) {
        let (token, list) = (self.token().await, self.list(self.memory.len()).await);
        let expected = contents(&list, &self.memory);
        assert_holds(self.near.read_list(&token, list).await.unwrap(), expected);
    }

    pub async fn cancel_read_list(&mut self) {
        let (token, list) = (self.token().await, self.list(self.memory.len()).await);
        let expected = contents(&list, &self.memory);
        if let Some(pages) = cancel(&mut self.random, self.near.read_list(&token, list)).await {
            assert_holds(pages.unwrap(), expected);
        }
    }

    pub async fn write_list(&mut self) {
        let (token, list) = (self.token().await, self.changes().await);
        self.near.write_list(&token, list).await.unwrap();
        if self.random.bool() {
            self.catch_up().await;
            self.assert_landed();
        }
    }

    /// Any part of the list may land, so it is written again.
    pub async fn cancel_write_list(&mut self) {
        let (token, list) = (self.token().await, self.changes().await);
        let freeze = |(offset, page): (u64, Region)| (offset, page.freeze());
        let list: Vec<_> = list.into_iter().map(freeze).collect();
        match cancel(&mut self.random, self.near.write_list(&token, list.clone())).await {
            Some(written) => written.unwrap(),
            None => self.near.write_list(&token, list).await.unwrap(),
        };
    }

    pub async fn share(&mut self) {
        let length = self.length(times(2 << 20, 100_000)).max(1);
        let mut pool = self.endpoints[1].region(length).await.unwrap();
        let share = self.far.share(&pool).await.unwrap();
        for _ in 0..2 {
            pool.copy_from_slice(&pattern(length, self.random.usize(..251)));
            let list = self.list(length).await;
            let expected = contents(&list, &pool);
            let pages = self.near.read_list(&share.token(), list).await;
            assert_holds(pages.unwrap(), expected);
        }
        share.revoke().await.unwrap();
    }

    pub async fn cancel_share(&mut self) {
        let pool = self.endpoints[1].region(64).await.unwrap();
        if let Some(share) = cancel(&mut self.random, self.far.share(&pool)).await {
            let revoked = cancel(&mut self.random, share.unwrap().revoke()).await;
            revoked.transpose().unwrap();
        }
    }
}

fn contents(list: &[(u64, Region)], memory: &[u8]) -> Vec<Vec<u8>> {
    let of = |(offset, page): &(u64, Region)| memory[*offset as usize..][..page.len()].to_vec();
    list.iter().map(of).collect()
}

#[track_caller]
fn assert_holds(pages: Vec<Region>, expected: Vec<Vec<u8>>) {
    let found = pages.iter().map(|page| &page[..]);
    assert!(
        found.eq(&expected),
        "a list of {} READs is wrong",
        expected.len()
    );
}
