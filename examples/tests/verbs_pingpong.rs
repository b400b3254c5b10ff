//! Runs `verbs_pingpong` against itself and, on Soft-RoCE, against rdma-core's programs.

use std::{
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    path::PathBuf,
    process::{Child, Command, Output, Stdio},
    sync::Mutex,
    time::Duration,
};

const TRANSPORTS: [&str; 4] = ["rc", "uc", "ud", "srq"];
/// More exchanges than receives, so that they are posted again.
const RUN: &[&str] = &["-n", "24", "-r", "8", "-c"];

/// Two programs that poll fill two processors.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

fn device() -> String {
    std::env::var("RDMA_TEST_DEVICE").unwrap_or_else(|_| "shm".into())
}

fn program(path: PathBuf, transport: &str, flags: &[&str]) -> Command {
    let mut command = Command::new("timeout");
    command.arg("120").arg(path).args(["-d", &device()]);
    command.args(flags);
    if transport == "srq" {
        command.args(["-q", "3"]);
    }
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn ours(transport: &str, flags: &[&str]) -> Command {
    let test = std::env::current_exe().unwrap();
    let path = test.with_file_name("../examples/verbs_pingpong");
    assert!(path.exists(), "run `cargo build --examples` first");
    let mut command = program(path, transport, flags);
    command.args(["--transport", transport]);
    command
}

/// They cannot pick a GID. On Soft-RoCE, slot 1 has the IPv4 address.
fn stock(transport: &str, flags: &[&str]) -> Command {
    let mut command = program(format!("ibv_{transport}_pingpong").into(), transport, flags);
    command.args(["-g", "1"]);
    command
}

/// Starts our server, and gives its port.
fn serve(mut server: Command) -> (Child, String) {
    let (mut child, mut line) = (server.args(["-p", "0"]).spawn().unwrap(), String::new());
    let mut output = BufReader::new(child.stdout.as_mut().unwrap());
    output.read_line(&mut line).unwrap();
    match line.trim().rsplit_once(':') {
        Some((_, port)) => (child, port.to_owned()),
        None => panic!("no server: {:?}", child.wait_with_output()),
    }
}

/// A stock server neither picks a port nor says when it listens.
fn serve_stock(mut server: Command) -> (Child, String) {
    let free = TcpListener::bind("127.0.0.1:0").unwrap().local_addr();
    let port = free.unwrap().port();
    let mut child = server.args(["-p", &port.to_string()]).spawn().unwrap();
    let listens = |table| {
        let table = std::fs::read_to_string(table).unwrap();
        let is_ours = |line: &str| line.contains(&format!(":{port:04X} ")) && line.contains(" 0A ");
        table.lines().any(is_ours)
    };
    while !["/proc/net/tcp", "/proc/net/tcp6"].into_iter().any(listens) {
        assert_eq!(child.try_wait().unwrap(), None, "the server ended");
        std::thread::sleep(Duration::from_millis(20));
    }
    (child, port.to_string())
}

fn run_against((server, port): (Child, String), mut client: Command) -> [Output; 2] {
    let client = client.args(["-p", &port, "127.0.0.1"]).output().unwrap();
    [server.wait_with_output().unwrap(), client]
}

#[track_caller]
fn assert_finished(output: &Output, transport: &str) {
    let text = String::from_utf8_lossy(&output.stdout);
    let bytes = 24 * 2 * if transport == "ud" { 1024 } else { 4096 };
    let reports = text.contains(&format!("\n{bytes} bytes in ")) && text.contains("\n24 iters in ");
    // A stock server only mentions data that fails its check.
    let succeeded = output.status.success() && !text.contains("invalid data");
    assert!(succeeded && reports, "{transport}: {output:?}");
}

#[track_caller]
fn assert_failed(output: &Output, cause: &str) {
    let names_cause = String::from_utf8_lossy(&output.stderr).contains(cause);
    let exited = matches!(output.status.code(), Some(1 | 2));
    assert!(exited && names_cause, "{cause}: {output:?}");
}

fn is_iwarp() -> bool {
    device().starts_with("siw")
}

#[test]
fn it_runs_against_itself_unless_the_device_needs_rdma_cm() {
    let _turn = ONE_AT_A_TIME.lock();
    for transport in TRANSPORTS {
        for wait in [None, Some("-e")] {
            let output = ours(transport, RUN).arg("--pair").args(wait).output();
            match is_iwarp() {
                true => assert_failed(&output.unwrap(), &format!("on {}", device())),
                false => assert_finished(&output.unwrap(), transport),
            }
        }
    }
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn on_soft_roce_it_runs_against_the_stock_programs_in_both_roles() {
    let _turn = ONE_AT_A_TIME.lock();
    for transport in TRANSPORTS {
        for wait in [&[][..], &["-e"]] {
            let flags = &[RUN, wait].concat();
            let as_server = run_against(serve(ours(transport, flags)), stock(transport, flags));
            let as_client =
                run_against(serve_stock(stock(transport, flags)), ours(transport, flags));
            for output in as_server.iter().chain(&as_client) {
                assert_finished(output, transport);
            }
        }
    }
}

#[test]
fn bad_flags_are_named() {
    for (transport, flags, cause) in [
        ("rc", &["-m", "1500"][..], "256, 512, 1024, 2048 and 4096"),
        ("rc", &["-g", "0310"], "no GID at index 200"),
        ("ud", &["-s", "0x1001"], "--size is 4097"),
        ("srq", &["-r", "2"], "--num-qp is 3"),
    ] {
        assert_failed(&ours(transport, flags).output().unwrap(), cause);
    }
}

#[test]
fn a_client_that_speaks_something_else_is_reported() {
    let (server, port) = serve(ours("rc", &["-e", "-r", "1"]));
    let mut client = TcpStream::connect(format!("127.0.0.1:{port}")).unwrap();
    client.write_all(&[b'\n'; 52]).unwrap();
    assert_failed(&server.wait_with_output().unwrap(), "\\n\", no address");
}
