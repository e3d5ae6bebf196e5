//! A TCP relay that treats a receiver's control connection, its first, apart from its lanes.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use socket2::SockRef;

#[derive(Clone, Copy)]
pub enum Treatment {
    Forward(SocketAddr),
    /// Makes the caller's hello name wire version 2 alone.
    ForwardAsVersion2(SocketAddr),
}

pub struct Relay {
    pub address: SocketAddr,
    listener: TcpListener,
    mutes_lanes: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Relay {
    pub fn new(control: Treatment, lanes: Treatment) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, ours) = (listener.local_addr().unwrap(), listener.try_clone().unwrap());
        let mutes_lanes = Arc::new(AtomicBool::new(false));
        let mut plan = std::iter::once((control, Arc::default()))
            .chain(std::iter::repeat((lanes, mutes_lanes.clone())));
        let thread = thread::spawn(move || {
            for (caller, (treatment, mute)) in ours.incoming().map_while(Result::ok).zip(&mut plan)
            {
                thread::spawn(move || relay(caller, treatment, &mute));
            }
        });
        Self { address, listener, mutes_lanes, thread: Some(thread) }
    }

    /// From now on, what the sender puts on a lane is lost.
    pub fn mute_lanes(&self) {
        self.mutes_lanes.store(true, Ordering::SeqCst);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        SockRef::from(&self.listener).shutdown(Shutdown::Both).unwrap();
        self.thread.take().unwrap().join().unwrap();
    }
}

fn relay(mut caller: TcpStream, treatment: Treatment, mute: &AtomicBool) -> io::Result<()> {
    let (Treatment::Forward(address) | Treatment::ForwardAsVersion2(address)) = treatment;
    let mut callee = TcpStream::connect(address)?;
    let mut hello = [0; 50];
    caller.read_exact(&mut hello)?;
    if matches!(treatment, Treatment::ForwardAsVersion2(_)) {
        (hello[14], hello[16]) = (2, 2);
    }
    callee.write_all(&hello)?;
    thread::scope(|scope| {
        scope.spawn(|| pump(&caller, &callee, &AtomicBool::new(false)));
        pump(&callee, &caller, mute);
    });
    Ok(())
}

fn pump(mut from: &TcpStream, mut to: &TcpStream, mute: &AtomicBool) {
    let _ = to.set_nodelay(true);
    let mut buffer = vec![0; 64 << 10];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        if !mute.load(Ordering::SeqCst) && to.write_all(&buffer[..count]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Both);
}
