//! Hosts as network namespaces on one switch. They end with the processes that hold them.

use std::io::Read;
use std::process::{Child, Command, Stdio};

pub struct Network {
    switch: Child,
    hosts: Vec<Child>,
}

impl Network {
    pub fn new(hosts: usize) -> Self {
        let network =
            Self { switch: namespace(), hosts: (0..hosts).map(|_| namespace()).collect() };
        ip(&network.switch, "link add switch up type bridge");
        for (index, host) in network.hosts.iter().enumerate() {
            ip(
                &network.switch,
                &format!(
                    "link add port{index} up master switch type veth peer name eth0 netns {}",
                    host.id()
                ),
            );
            ip(host, &format!("address add {}/24 dev eth0", Self::address(index)));
            ip(host, "link set eth0 up");
            ip(host, "link set lo up");
        }
        network
    }

    pub fn address(host: usize) -> String {
        format!("10.7.0.{}", host + 1)
    }

    /// A command that runs the rest of its arguments on `host`.
    pub fn enter(&self, host: usize) -> Vec<String> {
        enter(&self.hosts[host])
    }

    /// Drops all of a host's traffic, and tells it nothing.
    pub fn cut(&self, host: usize) {
        ip(&self.switch, &format!("link set port{host} nomaster"));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for holder in self.hosts.iter_mut().chain([&mut self.switch]) {
            holder.kill().and_then(|()| holder.wait()).unwrap();
        }
    }
}

fn namespace() -> Child {
    let mut command = Command::new("unshare");
    command
        .args(["--net", "sh", "-c", "echo; exec cat"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut holder = command.spawn().unwrap();
    holder.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    holder
}

fn enter(holder: &Child) -> Vec<String> {
    vec!["nsenter".into(), format!("--net=/proc/{}/ns/net", holder.id())]
}

fn ip(holder: &Child, words: &str) {
    let enter = enter(holder);
    assert!(
        Command::new(&enter[0])
            .args(&enter[1..])
            .arg("ip")
            .args(words.split(' '))
            .status()
            .unwrap()
            .success(),
        "{words}"
    );
}
