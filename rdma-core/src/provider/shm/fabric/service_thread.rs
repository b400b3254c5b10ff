//! The thread that acts for a process while its program calls nothing.

use super::{acceptor::Acceptor, node::Node};
use crate::provider::shm::{model::Model, os::socket};
use std::{
    io,
    sync::Arc,
    thread::{self, JoinHandle},
};

/// Only the program's own handles hold one, so that the thread never has to join itself.
pub struct ServiceThread {
    pub node: Arc<Node>,
    acceptor: Arc<Acceptor>,
    thread: Option<JoinHandle<()>>,
}

impl ServiceThread {
    pub fn start(model: &Arc<Model>) -> io::Result<Self> {
        let node = Arc::new(Node::new(model)?);
        let acceptor = Acceptor::open(&node, socket::listen(&node.socket_name(node.id))?, None)?;
        let event_loop = node.event_loop.clone();
        let mut this = Self {
            node,
            acceptor,
            thread: None,
        };
        let thread = thread::Builder::new().name("rdma-shm".into());
        this.thread = Some(thread.spawn(move || event_loop.run())?);
        Ok(this)
    }
}

impl Drop for ServiceThread {
    fn drop(&mut self) {
        self.acceptor.close();
        self.node.linger.stop();
        self.node.event_loop.stop();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
