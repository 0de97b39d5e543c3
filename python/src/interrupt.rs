//! Ctrl-C during a compile.
//!
//! Python only notes a signal while Sateen runs, and asking it takes the GIL, whose holder may be waiting for this
//! compile, as a fork does. So a compile puts a handler of its own in front of Python's, and asks only after a signal.

use std::error::Error;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::{mem, ptr};

use pyo3::prelude::*;
use sateen::internal::Watch;

type Handler = extern "C" fn(c_int);

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
static PYTHONS_HANDLER: AtomicUsize = AtomicUsize::new(0);

extern "C" fn on_interrupt(signal: c_int) {
    // SAFETY: a handler of this type was stored before this one was installed.
    let pythons = unsafe { mem::transmute::<usize, Handler>(PYTHONS_HANDLER.load(Ordering::SeqCst)) };
    pythons(signal);
    IS_INTERRUPTED.store(true, Ordering::SeqCst);
}

const OWN_HANDLER: Handler = on_interrupt;

fn current_action() -> libc::sigaction {
    // SAFETY: zeros are a valid action, which the call fills.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(libc::SIGINT, ptr::null(), &mut action);
        action
    }
}

fn install(handler: libc::sighandler_t) {
    let action = libc::sigaction { sa_sigaction: handler, ..current_action() };
    // SAFETY: both callers replace a `Handler` with another.
    unsafe { libc::sigaction(libc::SIGINT, &action, ptr::null_mut()) };
}

/// Gives Python its handler back when it is dropped.
struct CtrlC;

/// Watches the main thread, the only one on which Python handles signals.
pub fn watch() -> Option<Box<dyn Watch>> {
    // SAFETY: neither has preconditions. The C library has a function for the first only since 2.30.
    let is_main_thread = unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) };
    let action = current_action();
    let is_plain_handler = action.sa_flags & libc::SA_SIGINFO == 0
        && ![libc::SIG_DFL, libc::SIG_IGN, OWN_HANDLER as usize].contains(&action.sa_sigaction);
    if !is_main_thread || !is_plain_handler {
        return None;
    }
    PYTHONS_HANDLER.store(action.sa_sigaction, Ordering::SeqCst);
    IS_INTERRUPTED.store(false, Ordering::SeqCst);
    install(OWN_HANDLER as usize);
    Some(Box::new(CtrlC))
}

impl Watch for CtrlC {
    fn is_interrupted(&self) -> bool {
        IS_INTERRUPTED.load(Ordering::SeqCst)
    }

    fn handle(&self) -> Result<(), Box<dyn Error + Send + Sync>> {
        IS_INTERRUPTED.store(false, Ordering::SeqCst);
        Ok(Python::attach(|py| py.check_signals())?)
    }
}

impl Drop for CtrlC {
    fn drop(&mut self) {
        // The user's handler may have installed another.
        if current_action().sa_sigaction == OWN_HANDLER as usize {
            install(PYTHONS_HANDLER.load(Ordering::SeqCst));
        }
    }
}

/// What a signal's handler raised, if that is why a compile failed.
pub fn raised(error: &sateen::Error) -> Option<PyErr> {
    match error {
        sateen::Error::Interrupted { cause } => Python::attach(|py| Some(cause.downcast_ref::<PyErr>()?.clone_ref(py))),
        sateen::Error::Runtime(sateen::runtime::Error::Compile(cause)) => raised(cause.downcast_ref()?),
        _ => None,
    }
}
