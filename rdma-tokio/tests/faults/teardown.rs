//! Whatever fails, is cancelled or is dropped, in whatever order, leaves nothing behind.

use crate::support::{process::Holdings, *};
use futures::FutureExt;
use rdma_core::testing::{Object, Profile};
use std::{any::Any, pin::pin};

#[tokio::test]
async fn a_failure_at_any_step_of_the_set_up_leaks_no_object() {
    use Object::*;
    let device = Profile::new().pinning().install();
    // A queue pair that asks for inline data would be tried again.
    let settings = config().device(device.name()).inline_limit(0);
    let attempt = async || {
        let (client, server) = (
            Endpoint::new(settings.clone())?,
            Endpoint::new(settings.clone())?,
        );
        let listener = server.listen("127.0.0.1:0").await?;
        let connection = client.connect(listener.local_addr()).await?;
        connection.grant(vec![0; 8], Rights::READ).await?;
        connection.close().await
    };
    for kind in [
        Context,
        Domain,
        CmChannel,
        CmId,
        Channel,
        CompletionQueue,
        QueuePair,
        Region,
        Window,
    ] {
        let mut failures = 0;
        for nth in 1..=times(6, 2) {
            // Short of memory, a smaller completion queue would be tried.
            let code = if kind == CompletionQueue {
                nix::libc::EIO
            } else {
                nix::libc::ENOMEM
            };
            device.fail_creation(kind, nth, code);
            failures += usize::from(bounded(attempt()).await.is_err());
            eventually(&format!("all is freed after {kind:?} {nth}"), || {
                device.live_objects() == 0
            })
            .await;
        }
        // The pool gets over a failure by asking for less.
        assert!(failures > 0 || kind == Region, "no {kind:?} was created");
    }
}

#[tokio::test]
async fn a_connect_cancelled_at_any_step_leaks_nothing() {
    let _turn = machine::share().await;
    process::alone(async {
        let before = Holdings::after_warming_up().await;
        let (client, server) = (endpoint(config()), endpoint(config()));
        let listener = server.listen("0.0.0.0:0").await.unwrap();
        let mut finished = 0;
        for round in 0..times(1000, 16) {
            let mut connecting = pin!(client.connect(listener.local_addr()));
            let mut polls = round % 16;
            let cut_short = std::future::poll_fn(|cx| match polls.checked_sub(1) {
                Some(left) => {
                    polls = left;
                    connecting.poll_unpin(cx).map(Some)
                }
                None => None.into(),
            });
            finished += usize::from(bounded(cut_short).await.transpose().unwrap().is_some());
            while listener.accept().now_or_never().is_some() {}
        }
        assert!(finished > 0, "the last steps were never reached");
        drop((client, server, listener));
        before.come_back().await;
    })
    .await;
}

/// Every kind of handle, with work in flight.
async fn busy_handles() -> (Arc<Connection>, Vec<Box<dyn Any + Send>>) {
    let (clients, servers) = (endpoint(config()), endpoint(config()));
    let listener = servers.listen("0.0.0.0:0").await.unwrap();
    let client = Arc::new(
        bounded(clients.connect(listener.local_addr()))
            .await
            .unwrap(),
    );
    let server = bounded(listener.accept()).await.unwrap();
    let unaccepted = bounded(clients.connect(listener.local_addr()))
        .await
        .unwrap();
    let grant = server
        .grant(vec![1; 100_000], Rights::READ | Rights::WRITE)
        .await
        .unwrap();
    let (token, buffer) = (grant.token(), client.buffer(5000).await.unwrap());
    let kept = bounded(client.read(&token, 0, 50_000)).await.unwrap();
    let worker = client.clone();
    let mut work = Box::pin(async move {
        let (data, message) = (pattern(50_000, 0), pattern(200_000, 1));
        let _ = tokio::join!(
            worker.read(&token, 0, 50_000),
            worker.write(&token, 50_000, data),
            worker.send(message),
            worker.recv()
        );
    });
    assert!((&mut work).now_or_never().is_none());
    let handles: Vec<Box<dyn Any + Send>> = vec![
        Box::new(clients),
        Box::new(servers),
        Box::new(listener),
        Box::new(server),
        Box::new(unaccepted),
        Box::new(grant),
        Box::new(buffer),
        Box::new(kept),
        Box::new(work),
    ];
    (client, handles)
}

#[tokio::test]
async fn handles_dropped_in_any_order_leak_nothing() {
    let _turn = machine::share().await;
    process::alone(async {
        let before = Holdings::after_warming_up().await;
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..times(100, 4) {
            let (client, mut handles) = busy_handles().await;
            handles.push(Box::new(client));
            random.shuffle(&mut handles);
            for handle in handles {
                drop(handle);
                if random.bool() {
                    sleep(Duration::ZERO).await;
                }
            }
        }
        before.come_back().await;
    })
    .await;
}

#[tokio::test]
async fn a_runtime_dropped_with_work_in_flight_fails_that_work_and_leaks_nothing() {
    let _turn = machine::share().await;
    process::alone(async {
        let before = Holdings::after_warming_up().await;
        for round in 0..times(40, 4) {
            let (workers, handles_outlive_it) = (round % 2 * 2, round / 2 % 2 == 0);
            let doomed = std::thread::spawn(move || {
                let runtime = process::runtime(workers);
                let (client, mut handles) = runtime.block_on(busy_handles());
                if !handles_outlive_it {
                    let owned = std::mem::take(&mut handles);
                    runtime.spawn(std::future::pending::<()>().map(|()| drop(owned)));
                }
                (client, handles)
            });
            eventually("the runtime ends", || doomed.is_finished()).await;
            let (client, _handles) = doomed.join().unwrap();
            bounded(client.send("too late")).await.unwrap_err();
            bounded(client.grant(vec![0; 8], Rights::READ))
                .await
                .unwrap_err();
        }
        before.come_back().await;
    })
    .await;
}

#[tokio::test]
async fn a_task_on_another_runtime_is_woken_when_the_endpoints_runtime_goes() {
    let _turn = machine::share().await;
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    // A peer on the same runtime could go first, which would be a second true cause.
    let survivor = endpoint(config());
    let owner = std::thread::spawn(move || {
        process::runtime(0).block_on(async {
            let server = endpoint(config());
            let listener = server.listen("0.0.0.0:0").await.unwrap();
            sender
                .send((connect(&server, &survivor).await, listener, server))
                .unwrap();
            let _ = stopped.await;
        });
    });
    let ((client, _peer), listener, server) = bounded(receiver).await.unwrap();
    let address = listener.local_addr();
    let receiving = parked(async move { client.recv().await }).await;
    let accepting = parked(async move { listener.accept().await }).await;
    drop(stop);
    let errors = [
        bounded(receiving).await.unwrap().unwrap_err(),
        bounded(accepting).await.unwrap().unwrap_err(),
    ];
    owner.join().unwrap();
    for error in errors
        .iter()
        .chain([&bounded(server.connect(address)).await.unwrap_err()])
    {
        assert_error(error, ErrorKind::ConnectionAborted, "has shut down");
    }
}
