//! A caller knows a model or session by a number that is never used again, not by a pointer. So no order of calls
//! can reach freed memory: a closed handle is only absent, and a running call keeps what it uses alive.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use crate::{Canceller, Error, Model, Result, Session, error};

pub type Handle = u64;

pub struct OpenSession {
    pub canceller: Canceller,
    session: Mutex<Session>,
    /// Held during a trim, for which a call waits.
    trimming: Mutex<()>,
    model: Handle,
}

impl OpenSession {
    /// Refuses a second call at once, which from inside a callback could only wait for ever.
    pub fn lock(&self) -> Result<MutexGuard<'_, Session>> {
        let _trimming = self.trimming.lock();
        match self.session.try_lock() {
            Ok(session) => Ok(session),
            Err(TryLockError::Poisoned(panicked)) => {
                let mut session = panicked.into_inner();
                session.distrust_cache();
                self.session.clear_poison();
                Ok(session)
            }
            Err(TryLockError::WouldBlock) => {
                Err(error!(Busy, "The session is in the middle of another call. Wait for it, or cancel it."))
            }
        }
    }
}

#[derive(Default)]
struct Table {
    last: Handle,
    models: BTreeMap<Handle, Model>,
    sessions: BTreeMap<Handle, Arc<OpenSession>>,
}

#[derive(Default)]
pub struct Handles(Mutex<Table>);

fn model_closed() -> Error {
    error!(Usage, "The model is closed. Load it again.")
}

impl Handles {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add_model(&self, model: Model) -> Handle {
        let table = &mut *self.table();
        table.last += 1;
        table.models.insert(table.last, model);
        table.last
    }

    /// Fails if the model was closed while the session was being opened.
    pub fn add_session(&self, model: Handle, session: Session) -> Result<Handle> {
        let canceller = session.canceller();
        let session =
            OpenSession { canceller, session: Mutex::new(session), trimming: Mutex::default(), model };
        let table = &mut *self.table();
        table.models.get(&model).ok_or_else(model_closed)?;
        table.last += 1;
        table.sessions.insert(table.last, Arc::new(session));
        Ok(table.last)
    }

    pub fn model(&self, handle: Handle) -> Result<Model> {
        self.table().models.get(&handle).cloned().ok_or_else(model_closed)
    }

    pub fn session(&self, handle: Handle) -> Result<Arc<OpenSession>> {
        let found = self.table().sessions.get(&handle).cloned();
        found.ok_or_else(|| error!(Usage, "The session is closed, or its model is. Open another."))
    }

    /// Of a model's sessions that aren't in the middle of a call.
    pub fn trim_sessions(&self, model: Handle) {
        let sessions =
            Vec::from_iter(self.table().sessions.values().filter(|open| open.model == model).cloned());
        for open in sessions {
            let _trimming = open.trimming.lock();
            open.session.try_lock().iter_mut().for_each(|session| session.trim());
        }
    }

    /// Its sessions stay open. It is freed after the table is unlocked, as that takes time.
    pub fn release(&self, model: Handle) {
        let _model = self.table().models.remove(&model);
    }

    /// Closes a session, or a model with its sessions.
    pub fn close(&self, handle: Handle) {
        self.release(handle);
        let is_closed =
            |&own: &Handle, session: &mut Arc<OpenSession>| own == handle || session.model == handle;
        let sessions = Vec::from_iter(self.table().sessions.extract_if(.., is_closed));
        sessions.iter().for_each(|(_, session)| session.canceller.cancel());
    }
}
