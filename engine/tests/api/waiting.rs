//! The four ways to wait, and futures under several runtimes.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

use kvferry::{ErrorKind, Outcome, Release, Session};

use crate::support::*;

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// The least that can run a future. It polls only when woken, or at the very end of its patience.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    let (mut future, waker) = (pin!(future), Arc::new(Unparker(thread::current())).into());
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        thread::park_timeout(PATIENCE);
        assert!(Instant::now() < deadline, "the future was never woken");
    }
}

fn spin_on<T>(mut look: impl FnMut() -> Option<T>) -> T {
    eventually("there is something to see", || look().is_some());
    look().unwrap()
}

type Way = fn(&Session) -> (Release, Outcome);

/// Each waits for the release first, which implies the outcome, and then the other way round.
const WAYS: [Way; 8] = [
    |session| (session.wait_released(), session.try_outcome().unwrap()),
    |session| (session.wait_released_until(soon()).unwrap(), session.try_outcome().unwrap()),
    |session| (spin_on(|| session.try_released()), session.try_outcome().unwrap()),
    |session| (block_on(session.released()), session.try_outcome().unwrap()),
    |session| then_release(session.wait(), session),
    |session| then_release(session.wait_until(soon()).unwrap(), session),
    |session| then_release(spin_on(|| session.try_outcome()), session),
    |session| then_release(block_on(session.outcome()), session),
];

fn soon() -> Instant {
    Instant::now() + PATIENCE
}

fn then_release(outcome: Outcome, session: &Session) -> (Release, Outcome) {
    (session.wait_released(), outcome)
}

#[test]
fn every_way_to_wait_sees_the_same_outcome_and_release() {
    isolated(|| {
        let ((prefill, decode), blocks) = (pair(), ids(0..8));
        let proxy = Proxy::to(prefill.address());
        for (id, succeeds) in [(1, true), (2, false)] {
            proxy.stall_after(BLOCK_BYTES);
            let (tx, rx) = (prefill.send(id, &blocks), decode.recv(id, proxy.address(), &blocks));
            proxy.await_stall(&rx);
            let sessions: [&Session; 2] = [&tx, &rx];
            thread::scope(|scope| {
                let waiters =
                    sessions.map(|session| WAYS.map(|way| scope.spawn(move || way(session))));
                for session in sessions {
                    stays_undecided(session);
                    assert_eq!(session.wait_released_until(Instant::now()), None);
                }
                assert!(waiters.iter().flatten().all(|waiter| !waiter.is_finished()));

                if succeeds {
                    proxy.resume()
                } else {
                    drop(rx.abort())
                }
                for (session, waiters) in sessions.into_iter().zip(waiters) {
                    let expected = (Release::Safe, outcome(session));
                    assert_eq!(expected.1.is_ok(), succeeds);
                    waiters.into_iter().for_each(|seen| assert_eq!(seen.join().unwrap(), expected));
                    WAYS.iter().for_each(|again| assert_eq!(again(session), expected));
                }
            });
        }
        settle(&prefill, &decode);
    });
}

#[test]
fn futures_run_and_time_out_under_tokio() {
    let (prefill, decode) = pair();
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_time().build();
    runtime.unwrap().block_on(async {
        let rx = decode.recv(1, prefill.address(), &[0]);
        let task = tokio::spawn(rx.outcome());
        let cancelled = tokio::spawn(rx.released());
        assert!(tokio::time::timeout(GLANCE, rx.outcome()).await.is_err());
        cancelled.abort();
        assert!(cancelled.await.unwrap_err().is_cancelled());

        let tx = prefill.send(1, &[0]);
        tokio::time::timeout(PATIENCE, task).await.unwrap().unwrap().unwrap();
        assert_eq!(tx.released().await, Release::Safe);
        decode.assert_receives(&rx, &[0]);
    });
    settle(&prefill, &decode);
}

#[test]
fn futures_run_and_lose_races_under_smol() {
    async fn within<T>(limit: std::time::Duration, future: impl Future<Output = T>) -> Option<T> {
        let timer = async { Some(smol::Timer::after(limit).await).and(None) };
        smol::future::or(timer, async { Some(future.await) }).await
    }
    let ((prefill, decode), executor) = (pair(), smol::Executor::new());
    smol::block_on(executor.run(async {
        let rx = decode.recv(1, prefill.address(), &[0]);
        let task = executor.spawn(rx.outcome());
        assert_eq!(within(GLANCE, rx.released()).await, None);

        prefill.send(1, &[0]);
        within(PATIENCE, task).await.unwrap().unwrap();
        assert_eq!(rx.released().await, Release::Safe);
        decode.assert_receives(&rx, &[0]);
    }));
    settle(&prefill, &decode);
}

#[derive(Default)]
struct Counter(AtomicUsize);

impl Wake for Counter {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

fn poll<T>(
    future: &mut (impl Future<Output = T> + Unpin),
    waker: &Arc<impl Wake + Send + Sync + 'static>,
) -> Poll<T> {
    Pin::new(future).poll(&mut Context::from_waker(&Waker::from(waker.clone())))
}

#[test]
fn only_the_latest_waker_of_a_live_future_is_woken() {
    let prefill = Node::new(builder(Side::Prefill));
    let tx = prefill.cache.send(1, [0]).start().unwrap();
    let [replaced, latest, abandoned] = [(); 3].map(|()| Arc::new(Counter::default()));
    let (mut kept, mut dropped) = (tx.outcome(), tx.released());
    assert!(poll(&mut kept, &replaced).is_pending() && poll(&mut kept, &latest).is_pending());
    assert!(poll(&mut dropped, &abandoned).is_pending());
    drop(dropped);
    assert_eq!([&replaced, &abandoned].map(Arc::strong_count), [1, 1], "a waker was kept");
    assert_eq!(tx.try_outcome(), None, "dropping a future aborts nothing");

    let ending = tx.abort();
    let wakes = [&replaced, &latest, &abandoned].map(|counter| counter.0.load(Ordering::SeqCst));
    assert_eq!(wakes, [0, 1, 0]);
    for _ in 0..2 {
        assert_eq!(poll(&mut kept, &latest), Poll::Ready(ending.outcome.clone()));
    }
}

struct Callback<F>(F);

impl<F: Fn()> Wake for Callback<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

#[test]
fn a_waker_may_call_back_into_the_engine() {
    isolated(|| {
        let (prefill, decode) = pair();
        let next = decode.recv(2, prefill.address(), &[1]);
        let rx = decode.recv(1, prefill.address(), &[0]);
        let (engine, mut future) = (decode.engine.clone(), rx.outcome());
        assert!(poll(&mut future, &Arc::new(Callback(move || drop(engine.abort(2))))).is_pending());

        prefill.send(1, &[0]);
        decode.assert_receives(&rx, &[0]);
        assert_fails(&next, ErrorKind::Aborted);
        settle(&prefill, &decode);
    });
}
