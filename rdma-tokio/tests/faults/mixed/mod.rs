//! Every operation at once, from many tasks at both ends, under random settings.
//!
//! A seed fixes a round's settings and each task's operations, but not how the tasks interleave.
//! `RDMA_MIXED_SEED` repeats one round, `RDMA_MIXED_TIME` (such as `60s`) is how long new rounds
//! begin, and `RDMA_MIXED_ONLY` (such as `send,read`) narrows the operations.

mod lane;
mod lists;
mod operations;
mod plan;

use crate::support::{link::*, *};
use fastrand::Rng;
use lane::Lane;
use plan::Plan;
use std::env;
use tokio::{
    sync::{Barrier, mpsc},
    task::JoinSet,
};

#[tokio::test]
async fn on_a_calm_link() {
    with_link(rounds(false)).await;
}

#[tokio::test]
#[ignore = "needs the virtual machine"]
async fn on_a_link_that_loses_packets() {
    with_link(rounds(true)).await;
}

async fn rounds(lossy: bool) {
    let fixed = env::var("RDMA_MIXED_SEED").ok();
    let fixed = fixed.map(|seed| seed.parse().expect("RDMA_MIXED_SEED"));
    let time = env::var("RDMA_MIXED_TIME").unwrap_or(format!("{}s", times(4, 12)));
    let until = Instant::now() + humantime::parse_duration(&time).expect("RDMA_MIXED_TIME");
    loop {
        let seed = fixed.unwrap_or_else(|| fastrand::u64(..));
        eprintln!("RDMA_MIXED_SEED={seed}");
        let plan = Plan::new(Rng::with_seed(seed), lossy);
        let described = format!("{plan:?}");
        let run = move || process::runtime(plan.workers).block_on(bounded(round(plan)));
        let outcome = tokio::task::spawn_blocking(run).await;
        assert!(outcome.is_ok(), "RDMA_MIXED_SEED={seed}: {described}");
        if fixed.is_some() || Instant::now() > until {
            break;
        }
    }
}

async fn round(mut plan: Plan) {
    let link = plan.link();
    let ends = <[_; 2]>::from(link.pair().await).map(Arc::new);
    let (mut lanes, mut sorters) = (Vec::new(), Vec::new());
    for (near, far, endpoints) in [
        (&ends[0], &ends[1], [&link.near, &link.far]),
        (&ends[1], &ends[0], [&link.far, &link.near]),
    ] {
        let mut inboxes = Vec::new();
        for number in 0..plan.lanes {
            let (inbox, arrivals) = mpsc::unbounded_channel();
            let mut lane = Lane::new(number as u8, near, far, endpoints, arrivals, &mut plan);
            lane.token().await;
            inboxes.push(inbox);
            lanes.push(lane);
        }
        sorters.push(tokio::spawn(sort(far.clone(), inboxes, plan.random.fork())));
    }
    if plan.lossy {
        link.impair(&format!("loss {}%", plan.random.u8(1..=3)))
            .await;
    }
    let everyone = Arc::new(Barrier::new(lanes.len()));
    let start = |lane| drive(lane, plan.steps, plan.lull, everyone.clone());
    let lanes = JoinSet::from_iter(lanes.into_iter().map(start))
        .join_all()
        .await;
    for (end, sorter) in ends.iter().zip(sorters) {
        end.close().await.unwrap();
        sorter.await.unwrap();
    }
    lanes.into_iter().for_each(Lane::assert_nothing_else_came);
    if plan.lossy {
        eprintln!("{} packets were lost so far", link.dropped_packets());
        link.impair("loss 0%").await;
    }
}

async fn drive(mut lane: Lane, steps: usize, lull: Duration, everyone: Arc<Barrier>) -> Lane {
    for step in 0..steps {
        if step == steps / 2 {
            // Only silence brings out the keepalive, whose probes then meet the returning traffic.
            everyone.wait().await;
            sleep(lull.mul_f64(0.5 + lane.random.f64() / 2.0)).await;
        }
        lane.step().await;
    }
    lane.catch_up().await;
    lane.revoke().await;
    lane
}

/// Hands each message to the lane that sent it, and now and then holds the senders back.
async fn sort(end: Arc<Connection>, inboxes: Vec<mpsc::UnboundedSender<Bytes>>, mut random: Rng) {
    loop {
        let received = match random.u8(..100) {
            0 => {
                sleep(Duration::from_millis(10)).await;
                continue;
            }
            1..20 => lane::cancel(&mut random, end.recv()).await,
            _ => Some(end.recv().await),
        };
        match received.transpose().unwrap() {
            Some(Some(message)) => {
                let lane = message.first().copied().unwrap_or(0);
                // A lane that is gone has failed, and says why itself.
                _ = inboxes[usize::from(lane)].send(message);
            }
            Some(None) => return,
            None => {}
        }
    }
}
