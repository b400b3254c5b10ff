//! The command lines of the programs that are compared, and how their output is read.

/// A server and a client that take the same arguments, the client with a host after them.
#[derive(Clone)]
pub struct Program {
    pub command: String,
    /// The iterations, or the milliseconds of a program that runs for a set time.
    pub iters: u64,
    /// The flag that sets that.
    pub length: fn(u64) -> String,
    /// Finds the microseconds per iteration in the client's output.
    pub read: fn(&str) -> Option<f64>,
    /// It starts its own server.
    pub standalone: bool,
}

impl Program {
    /// A program whose last line is that of `ibv_rc_pingpong`.
    pub fn like_pingpong(command: String, iters: u64) -> Self {
        Self {
            command,
            iters,
            length: |iters| format!("-n {iters}"),
            read: |output| number_before(output, "usec/iter"),
            standalone: false,
        }
    }

    /// `prefix` goes in front of the command at both ends.
    pub fn under(self, prefix: &str) -> Self {
        Self {
            command: format!("{prefix} {}", self.command),
            ..self
        }
    }
}

pub fn pingpong(device: &str, size: u64, flags: &str, iters: u64) -> Program {
    Program::like_pingpong(format!("pingpong -d {device} -s {size} {flags}"), iters)
}

pub fn tcp(size: u64, flags: &str, iters: u64) -> Program {
    Program::like_pingpong(format!("tcp_pingpong -s {size} {flags}"), iters)
}

/// An iteration is a page of 32 KiB, in lists of 300.
pub fn lists(device: &str, flags: &str, iters: u64) -> Program {
    Program::like_pingpong(format!("lists -d {device} -s 32KiB {flags}"), iters)
}

/// It starts its own server, and prints a rate of calls.
fn calls(command: String, iters: u64) -> Program {
    Program {
        read: |output| Some(1e6 / number_before(output, "calls/sec")?),
        standalone: true,
        ..Program::like_pingpong(command, iters)
    }
}

pub fn grpc(flags: &str, iters: u64) -> Program {
    calls(format!("grpc --pair {flags}"), iters)
}

pub fn service(flags: &str, millis: u64) -> Program {
    Program {
        length: |millis| format!("--time {millis}ms"),
        ..calls(format!("service {flags}"), millis)
    }
}

/// Its messages have 64 bytes.
pub fn iceoryx2(iters: u64) -> Program {
    Program {
        standalone: true,
        ..Program::like_pingpong("iceoryx2_pingpong".to_owned(), iters)
    }
}

fn ucx(test: &str, size: u64, iters: u64, read: fn(&str) -> Option<f64>) -> Program {
    let command =
        format!("env UCX_TLS=posix,cma,self ucx_perftest -f -v -w 100 -t {test} -s {size}");
    Program {
        read,
        ..Program::like_pingpong(command, iters)
    }
}

/// The last column of UCX's last line is messages per second.
fn ucx_rate(output: &str) -> Option<f64> {
    output
        .lines()
        .last()?
        .rsplit(',')
        .next()?
        .trim()
        .parse()
        .ok()
}

/// UCX counts each half of a round trip.
pub fn ucx_round_trip(size: u64, iters: u64) -> Program {
    ucx("tag_lat", size, iters, |output| {
        Some(2e6 / ucx_rate(output)?)
    })
}

pub fn ucx_stream(size: u64, iters: u64) -> Program {
    ucx("tag_bw", size, iters, |output| {
        Some(1e6 / ucx_rate(output)?)
    })
}

/// perftest's result is a row of bytes, iterations, peak and mean MiB/s, and millions per second.
pub fn perftest(command: String, iters: u64) -> Program {
    let read = |output: &str| {
        let numbers = |line: &str| {
            line.split_whitespace()
                .map(|word| word.parse().ok())
                .collect()
        };
        let mut rows = output.lines().filter_map(numbers);
        let row: Vec<f64> = rows.rfind(|row: &Vec<f64>| row.len() == 5)?;
        // Whichever column has more digits.
        Some(if row[0] < 128.0 {
            1.0 / row[4]
        } else {
            row[0] / (row[3] * 1.048576)
        })
    };
    Program {
        read,
        ..Program::like_pingpong(command, iters)
    }
}

pub fn number_before(output: &str, unit: &str) -> Option<f64> {
    let mut words = output
        .split_whitespace()
        .rev()
        .skip_while(|word| *word != unit);
    words.nth(1)?.parse().ok()
}

/// The percentile with this name in `pingpong`'s output.
pub fn percentile(output: &str, name: &str) -> Option<f64> {
    let mut words = output.split_whitespace().skip_while(|word| *word != name);
    words.nth(1)?.trim_end_matches(',').parse().ok()
}
