//! A scheduler's way to wait.

use std::thread;
use std::time::{Duration, Instant};

use kvferry::{Direction, ErrorKind, Event, EventKind, Gate, Phase, Queue, Release};
use rustix::event::{PollFd, PollFlags};

use crate::support::*;

/// Polls with a timeout that must not be reached.
#[track_caller]
fn poll(queue: &Queue, at_least: usize) -> Vec<Event> {
    let (mut events, began) = (Vec::new(), Instant::now());
    assert_eq!(queue.poll(&mut events, at_least, PATIENCE), events.len());
    assert!(began.elapsed() < PATIENCE, "waiting for {at_least} timed out");
    events
}

fn decided(events: &[Event]) -> Vec<u64> {
    let outcomes = events.iter().filter(|event| matches!(event.kind(), EventKind::Outcome(_)));
    outcomes.map(|event| event.id().as_u64().unwrap()).collect()
}

fn offers(count: u32) -> Node {
    let prefill = Node::new(builder(Side::Prefill));
    (0..count).for_each(|block| drop(prefill.send(block.into(), &[block])));
    prefill
}

#[test]
fn at_least_counts_sessions_and_not_events() {
    let prefill = offers(3);
    prefill.engine.abort(0);
    thread::scope(|scope| {
        let poller = scope.spawn(|| poll(&prefill.queue, 2));
        thread::sleep(GLANCE);
        assert!(!poller.is_finished(), "an outcome and a release are one session");
        prefill.engine.abort(2);
        assert_eq!(decided(&poller.join().unwrap()), [0, 2]);
    });
    assert_eq!(prefill.queue.len(), 1);
}

#[test]
fn asking_for_more_than_there_are_waits_for_those_that_there_are() {
    for at_least in [100, Queue::ALL] {
        let prefill = offers(3);
        thread::scope(|scope| {
            let poller = scope.spawn(|| poll(&prefill.queue, at_least));
            (0..3).for_each(|id| drop(prefill.engine.abort(id)));
            assert_eq!(decided(&poller.join().unwrap()), [0, 1, 2]);
        });
        assert!(prefill.queue.is_empty());
    }
}

#[test]
fn waiting_for_all_ignores_sessions_that_start_later() {
    // Nothing shows that the poller has begun to wait, so a round in which it had not is repeated.
    eventually("a poll for all returns beside a newcomer", || {
        let prefill = offers(1);
        thread::scope(|scope| {
            let poller = scope.spawn(|| poll(&prefill.queue, Queue::ALL));
            thread::sleep(GLANCE);
            prefill.send(1, &[1]);
            prefill.engine.abort(0);
            thread::sleep(GLANCE);
            prefill.engine.abort(1);
            decided(&poller.join().unwrap()) == [0]
        })
    });
}

#[test]
fn a_cap_leaves_the_other_events_for_the_next_call() {
    let (prefill, mut events) = (offers(4), Vec::new());
    (0..4).for_each(|id| drop(prefill.engine.abort(id)));
    let mut take = |cap| prefill.queue.poll_at_most(&mut events, 1, PATIENCE, cap);
    assert_eq!([0, 3, 3, 3, 3].map(&mut take), [0, 3, 3, 2, 0]);
    assert_eq!(decided(&events), [0, 1, 2, 3]);
    for pair in events.chunks(2) {
        assert_eq!(
            (pair[1].id(), pair[1].kind()),
            (pair[0].id(), &EventKind::Release(Release::Safe))
        );
    }
}

#[test]
fn the_descriptor_is_readable_exactly_while_there_are_events() {
    let (prefill, decode) = pair();
    let is_readable = |timeout: Duration| {
        let mut descriptors = [PollFd::new(&decode.queue, PollFlags::IN)];
        rustix::event::poll(&mut descriptors, Some(&timeout.try_into().unwrap())).unwrap() == 1
    };
    decode.recv(1, prefill.address(), &[0]).abort();
    assert!(is_readable(Duration::ZERO), "also for events from before its first use");
    decode.queue.poll_at_most(&mut Vec::new(), 0, Duration::ZERO, 1);
    assert!(is_readable(Duration::ZERO));
    assert_eq!(poll(&decode.queue, 0).len(), 1);

    decode.recv(2, prefill.address(), &[0]);
    assert!(!is_readable(GLANCE));
    prefill.send(2, &[0]);
    assert!(is_readable(PATIENCE));
    assert_eq!(decided(&poll(&decode.queue, 0)), [2]);
    assert!(!is_readable(Duration::ZERO));
}

#[test]
fn events_carry_the_tag_and_name_poisoned_and_freed_blocks() {
    let ((prefill, decode), queue) = (pair(), Queue::new().unwrap());
    let send = |id, tag| prefill.cache.send(id, [8, 2]).tag(tag).start_on(&queue).unwrap();
    let recv = |id, tag, blocks: [u32; 2]| {
        decode.cache.recv(id, [prefill.address()], blocks).tag(tag).start_on(&queue).unwrap()
    };
    send(1, 10);
    recv(1, 11, [5, 3]);
    send(2, 20).abort();
    recv(2, u64::MAX, [7, 6]);

    let events = poll(&queue, Queue::ALL);
    for (tag, id, direction, poisoned, freed) in [
        (10, 1, Direction::Send, &[][..], [8, 2]),
        (11, 1, Direction::Recv, &[], [5, 3]),
        (20, 2, Direction::Send, &[], [8, 2]),
        (u64::MAX, 2, Direction::Recv, &[7, 6], [7, 6]),
    ] {
        let own: Vec<_> = events.iter().filter(|event| event.tag() == tag).collect();
        assert!(own.iter().all(|event| (event.id(), event.direction()) == (&id.into(), direction)));
        let [outcome, release] = own[..] else { panic!("{own:?}") };
        assert!(
            matches!(outcome.kind(), EventKind::Outcome(result) if result.is_ok() == (id == 1))
        );
        assert_eq!(release.kind(), &EventKind::Release(Release::Safe));
        assert_eq!((outcome.blocks(0), release.blocks(0)), (poisoned.to_vec(), freed.to_vec()));
    }
}

#[test]
fn dropping_a_queue_aborts_the_sessions_that_only_it_keeps() {
    let ((prefill, decode), queue) = (pair(), Queue::new().unwrap());
    let gate = Gate::new();
    prefill.fill(1, &[1]);
    let kept = prefill.cache.send(1, [1]).start_on(&queue).unwrap();
    prefill.cache.send(2, [2]).gate(&gate).start_on(&queue).unwrap();
    let orphan = decode.recv(2, prefill.address(), &[2]);
    drop(queue.clone());
    reaches(&orphan, Phase::Preparing);

    drop(queue);
    assert!(assert_fails(&orphan, ErrorKind::Aborted).to_string().contains("dropped"));
    decode.assert_receives(&decode.recv(1, prefill.address(), &[1]), &[1]);
    outcome(&kept).unwrap();
    settle(&prefill, &decode);
}

#[test]
fn several_pollers_share_the_events_without_loss_or_repetition() {
    let prefill = offers(BLOCKS);
    let mut events: Vec<_> = thread::scope(|scope| {
        let drain = || {
            let (mut events, deadline) = (Vec::new(), Instant::now() + PATIENCE);
            while !prefill.queue.is_empty() && Instant::now() < deadline {
                prefill.queue.poll_at_most(&mut events, 1, PATIENCE, 3);
            }
            events
        };
        let pollers = [(); 3].map(|()| scope.spawn(drain));
        (0..BLOCKS).for_each(|id| drop(prefill.engine.abort(u64::from(id))));
        pollers.into_iter().flat_map(|poller| poller.join().unwrap()).collect()
    });
    events.sort_by(|a, b| a.id().cmp(b.id()));
    assert_eq!(events.len(), 2 * BLOCKS as usize);
    assert_eq!(decided(&events), (0..BLOCKS.into()).collect::<Vec<_>>());
}
