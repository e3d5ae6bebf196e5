//! GPU memory that the NIC writes. Run with `scripts/with-cuda-double scripts/rdma-guest TEST
//! --ignored`: Soft-RoCE takes the double's device pointers when its setting `peer_memory` is on.
#![cfg(feature = "rdma")]

mod cuda_support;
mod support;

use cuda_support::{get, isolated};
use kvferry_transport::{Link, LinkKind, Memory};
use support::*;

fn gpu_pair() -> Pair {
    let mut pair = Pair::unconnected(&options(LinkKind::Rdma));
    for end in [&mut pair.server, &mut pair.reader] {
        let len = REGION_BYTES as usize;
        let regions = vec![Memory::cuda(0, len).unwrap(), Memory::host(len).unwrap()];
        end.pool = Some(end.transport.register(regions, SLOTS).unwrap());
        for (region, bytes) in (0..).zip(&end.image) {
            end.pool().write(region, 0, bytes).unwrap();
        }
    }
    pair.source = pair.server.pool().id();
    pair.connect(LANE, sockets());
    pair
}

#[test]
#[ignore = "needs scripts/rdma-guest and the CUDA double"]
fn guest_double_peer_memory_is_read_in_place_and_flushed_even_when_aborted() {
    isolated(&["peer_memory=1"], |_| {
        let mut pair = gpu_pair();
        let findings = pair.reader.transport.diagnose(&[pair.reader.pool().clone()]);
        let detail = &findings.last().unwrap().detail;
        assert!(detail.starts_with("nearest to rxe0") && detail.contains("by nvidia-peermem"));
        pair.transfer(LANE, vec![block(0, KIB)]);

        let flushes = get("cuFlushGPUDirectRDMAWrites");
        let read = pair.submit(LANE, vec![strided(MIB, 32 * KIB, 8)]);
        pair.reader.wait(read.id);
        assert_eq!(get("cuFlushGPUDirectRDMAWrites"), flushes + 1);
        pair.finish(&read);
        // Tiny pieces are packed and staged all the same.
        pair.transfer(LANE, vec![strided(2 * MIB, 64, 500)]);

        let flushes = get("cuFlushGPUDirectRDMAWrites");
        let aborted = pair.submit(LANE, vec![block(0, MIB)]);
        pair.reader.poll(std::time::Duration::ZERO);
        pair.reader.port().fence(LANE);
        pair.wait(&aborted);
        assert_eq!(get("cuFlushGPUDirectRDMAWrites"), flushes + 1);
    });
}
