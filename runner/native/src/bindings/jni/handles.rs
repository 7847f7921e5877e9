//! Kotlin knows a model or session by a number that is never used again, not by a pointer. So no order of calls
//! can reach freed memory: a closed handle is only absent, and a running call keeps what it uses alive.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::bindings::c::SharedSession;
use crate::{Canceller, Error, Model, Result, Session, error};

pub type Handle = u64;

pub struct OpenSession {
    pub shared: SharedSession,
    model: Handle,
    /// Each reply has its own, so a cancel can come before the reply starts, and never reaches the next one.
    canceller: Mutex<Canceller>,
}

impl OpenSession {
    pub fn canceller(&self) -> MutexGuard<'_, Canceller> {
        self.canceller.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Table {
    last: Handle,
    models: BTreeMap<Handle, Model>,
    sessions: BTreeMap<Handle, Arc<OpenSession>>,
}

fn table() -> MutexGuard<'static, Table> {
    static TABLE: Mutex<Table> =
        Mutex::new(Table { last: 0, models: BTreeMap::new(), sessions: BTreeMap::new() });
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn model_closed() -> Error {
    error!(Usage, "The model is closed. Load it again.")
}

pub fn add_model(model: Model) -> Handle {
    let table = &mut *table();
    table.last += 1;
    table.models.insert(table.last, model);
    table.last
}

/// Fails if the model was closed while the session was being opened.
pub fn add_session(model: Handle, session: Session) -> Result<Handle> {
    let session = OpenSession { shared: SharedSession::new(session), model, canceller: Mutex::default() };
    let table = &mut *table();
    table.models.get(&model).ok_or_else(model_closed)?;
    table.last += 1;
    table.sessions.insert(table.last, Arc::new(session));
    Ok(table.last)
}

pub fn model(handle: Handle) -> Result<Model> {
    table().models.get(&handle).cloned().ok_or_else(model_closed)
}

pub fn session(handle: Handle) -> Result<Arc<OpenSession>> {
    let found = table().sessions.get(&handle).cloned();
    found.ok_or_else(|| error!(Usage, "The session is closed, or its model is. Open another."))
}

/// Closes a session, or a model with its sessions. They are freed after the table is unlocked, as that takes time.
pub fn close(handle: Handle) {
    let (_model, sessions) = {
        let table = &mut *table();
        let sessions =
            table.sessions.extract_if(.., |&own, session| own == handle || session.model == handle);
        let sessions = Vec::from_iter(sessions);
        (table.models.remove(&handle), sessions)
    };
    for (_, session) in &sessions {
        session.canceller().cancel();
    }
}
