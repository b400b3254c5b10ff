//! Ten thousand connections, with both ends in one process.

use crate::*;

const CONNECTIONS: usize = 10_000;
const DEPTH: u32 = 30;

fn resident_bytes() -> usize {
    number_after(
        &std::fs::read_to_string("/proc/self/status").unwrap(),
        "VmRSS:",
    ) * 1024
}

#[test]
fn idle_connections_cost_little_memory_and_no_descriptors() {
    in_own_process(|| {
        let plan = plan("shm");
        let (host, listener) = (&plan.host, plan.listen());
        let channel = CmChannel::new(host.device.provider()).unwrap();
        let memory = host.region(4096, Access::LOCAL_WRITE);
        let segments = [memory.segment(0, 64).unwrap()];
        let receives = [ReceiveRequest {
            id: 0,
            segments: &segments,
        }; DEPTH as usize];
        let prepare = |id: &CmId| {
            let queue_pair = host.queue_pair(RC, Capacity::new(DEPTH, DEPTH)).unwrap();
            id.prepare(&queue_pair).unwrap();
            // SAFETY: the region outlives the queue pairs.
            unsafe { queue_pair.post_receive(&receives) }.unwrap();
            queue_pair
        };
        let connect = || {
            let (id, channel) = (CmId::new(&channel).unwrap(), channel.clone());
            let client = Managed { id, channel };
            client
                .id
                .resolve_address(None, listener.address(), PATIENCE)
                .unwrap();
            expect_event!(client, CmEventKind::AddressResolved);
            client.id.resolve_route(&plan.link, PATIENCE).unwrap();
            expect_event!(client, CmEventKind::RouteResolved);
            let near = prepare(&client.id);
            client.id.connect(&near, &plan.link, &[]).unwrap();
            let (server, _) = listener.request();
            let far = prepare(&server.id);
            server.id.accept(&far, &plan.link, &[]).unwrap();
            expect_event!(client, CmEventKind::Accepted(_));
            client.id.establish(&near, &plan.link).unwrap();
            expect_event!(server, CmEventKind::Established);
            [(near, client), (far, server)]
        };

        let mut ends = Vec::from(connect());
        let (descriptors, resident) = (open_descriptors(), resident_bytes());
        ends.extend((1..CONNECTIONS).flat_map(|_| connect()));
        for (queue_pair, _) in &ends {
            // SAFETY: as above.
            unsafe { queue_pair.post_send(&[SendRequest::new(1, SEND, &segments)]) }.unwrap();
            let both = [host.completion(), host.completion()].map(|own| (own.id, own.status));
            assert_eq!(both, [(1, Status::Success), (0, Status::Success)]);
        }

        // A doorbell serves 4096 queue pairs, and takes four descriptors between its two ends.
        assert!(open_descriptors() <= descriptors + 4 * 2 * (CONNECTIONS / 4096));
        let each = (resident_bytes() - resident) / ends.len();
        let page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE);
        assert!(
            each <= 8192 + 2 * page.unwrap().unwrap() as usize,
            "{each} bytes for each end"
        );
        assert!(shared_memory().1 < ends.len() / 100, "too many mappings");
    });
}

#[test]
fn rings_are_freed_once_both_ends_have_gone_and_no_sooner() {
    in_own_process(|| {
        let plan = plan("shm");
        let listener = plan.listen();
        let connect = || {
            let client = plan.call(listener.address());
            let server = plan.complete(&client, &plan, &listener);
            client.exchange(&server, 8);
            (client, server)
        };
        // They keep the file that the others' rings are in, and fill a page of it.
        let _first = [connect(), connect()];
        let (before, _) = shared_memory();
        let ((client, server), other) = (connect(), connect());
        let (with_four, _) = shared_memory();

        server.receive(1, &[server.segment(0, 3000)]);
        client.run(SEND, &[client.fill(0, &pattern(1, 3000))]);
        drop(client);
        server.succeeds(1);
        assert_eq!(server.bytes(0, 3000), pattern(1, 3000));
        assert!(with_four > before);

        drop((server, other));
        eventually("freed rings", || {
            (shared_memory().0 <= before).then_some(())
        });
    });
}
