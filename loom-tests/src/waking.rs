//! Wakers, blocked threads and the queue's descriptor against completion. loom reports a lost
//! wake-up of a thread as a deadlock.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use kvferry::sim::Said;
use kvferry::{Gate, Release};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::*;

#[derive(Default)]
struct Task(AtomicUsize);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

impl Task {
    /// Polls on behalf of a new task. Returns that task if it has to wait.
    fn waiting_for(future: &mut (impl Future + Unpin)) -> Option<Arc<Self>> {
        let task = Arc::new(Self::default());
        let waker = Waker::from(task.clone());
        Pin::new(future).poll(&mut Context::from_waker(&waker)).is_pending().then_some(task)
    }

    fn wakes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

fn is_readable(queue: &Queue) -> bool {
    let mut fds = [PollFd::new(queue, PollFlags::IN)];
    rustix::event::poll(&mut fds, Some(&Timespec::default())).unwrap() == 1
}

#[test]
fn the_latest_waker_is_woken() {
    model(|| {
        let (rig, _engine, cache) = Rig::new();
        let (tx, reader) = sending(&rig, &cache);
        let mut outcome = tx.outcome();
        let peer = meanwhile(&rig, move |rig| rig.done(reader));
        let (_moved_from, latest) =
            (Task::waiting_for(&mut outcome), Task::waiting_for(&mut outcome));
        peer.join().unwrap();
        assert!(latest.is_none_or(|task| task.wakes() == 1));
        assert!(Task::waiting_for(&mut outcome).is_none());
    });
}

#[test]
fn a_release_wakes_a_task_that_the_outcome_woke_too_early() {
    model(|| {
        let ((rig, _engine, cache), queue) = (Rig::new(), Queue::new().unwrap());
        let (rx, connection, [read]) = receiving(&rig, &cache, &queue);
        let mut released = rx.released();
        let peer = meanwhile(&rig, move |rig| rig.disconnect(connection));
        let link = meanwhile(&rig, |rig| rig.complete(read));
        let task = Task::waiting_for(&mut released);
        [peer, link].into_iter().for_each(|thread| thread.join().unwrap());
        assert!(task.is_none_or(|task| task.wakes() == 1));
        assert_eq!(rx.try_released(), Some(Release::Safe));
    });
}

#[test]
fn every_blocked_thread_wakes() {
    model(|| {
        let (rig, _engine, cache) = Rig::new();
        let (tx, reader) = sending(&rig, &cache);
        let session = tx.clone();
        let waiter = spawn(move || session.wait_released());
        let peer = meanwhile(&rig, move |rig| rig.done(reader));
        assert!(tx.wait().is_ok());
        assert_eq!(waiter.join().unwrap(), Release::Safe);
        peer.join().unwrap();
    });
}

#[test]
fn a_blocked_poll_wakes() {
    model(|| {
        let ((rig, _engine, cache), queue) = (Rig::new(), Queue::new().unwrap());
        cache.send(ID, [0]).start_on(&queue).unwrap();
        let reader = rig.request(ID, 0, 1);
        let peer = meanwhile(&rig, move |rig| rig.done(reader));
        assert_eq!(queue.poll(&mut Vec::new(), Queue::ALL, Duration::MAX), 2);
        assert!(queue.is_empty());
        peer.join().unwrap();
    });
}

#[test]
fn a_poll_does_not_wait_for_a_session_that_fails_to_start() {
    model(|| {
        let ((_rig, _engine, cache), queue) = (Rig::new(), Queue::new().unwrap());
        let polled = queue.clone();
        let poller = spawn(move || polled.poll(&mut Vec::new(), 1, Duration::MAX));
        cache.send(ID, [99]).start_on(&queue).unwrap_err();
        assert_eq!((poller.join().unwrap(), queue.len()), (0, 0));
    });
}

#[test]
fn the_descriptor_is_readable_exactly_while_events_wait() {
    model(|| {
        let ((rig, _engine, cache), queue) = (Rig::new(), Queue::new().unwrap());
        let (rx, _, [read]) = receiving(&rig, &cache, &queue);
        let link = meanwhile(&rig, |rig| rig.complete(read));
        rx.abort();
        assert!(is_readable(&queue));
        let early = drain(&queue).len();
        link.join().unwrap();
        assert_eq!(is_readable(&queue), early < 2);
        assert_eq!(early + drain(&queue).len(), 2);
        assert!(!is_readable(&queue));
    });
}

#[test]
fn a_gate_that_opens_during_the_start_is_noticed() {
    model(|| {
        let ((rig, _engine, cache), gate) = (Rig::new(), Gate::new());
        let (reader, opened) = (rig.request(ID, 0, 1), gate.clone());
        let opener = spawn(move || opened.open());
        let _tx = cache.send(ID, [0]).gate(&gate).start().unwrap();
        opener.join().unwrap();
        rig.done(reader);
        assert_eq!(rig.said(), [Said::Commit]);
    });
}
