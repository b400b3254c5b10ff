//! Compares the bindings with what the C compiler makes of the installed headers.

use super::*;
use std::{
    fmt::Write as _,
    io::Write as _,
    mem::offset_of,
    process::{Command, Stdio},
};

/// Lists C expressions with the values that they have in Rust. `field = path` gives the Rust path
/// of a field that C reaches through an anonymous union.
macro_rules! layouts {
    ($($name:ident { $($($field:ident).+ $(= $($path:ident).+)?),* })*) => {{
        let mut facts = Vec::new();
        $(
            let name = stringify!($name);
            facts.push((format!("sizeof(struct {name})"), size_of::<$name>()));
            facts.push((format!("_Alignof(struct {name})"), align_of::<$name>()));
            $(facts.push((
                format!("offsetof(struct {name}, {})", stringify!($($field).+)),
                layouts!(@offset $name, $($($path).+,)? $($field).+),
            ));)*
        )*
        facts
    }};
    (@offset $name:ident, $($path:ident).+ $(, $($unused:ident).+)?) => {
        offset_of!($name, $($path).+)
    };
}

/// Every structure and field that the provider touches.
#[rustfmt::skip]
fn facts() -> Vec<(String, usize)> {
    let mut facts = layouts! {
        ibv_device { transport_type, name, dev_name }
        ibv_context {
            device, ops.alloc_mw, ops.dealloc_mw, ops.poll_cq, ops.req_notify_cq,
            ops.post_srq_recv, ops.post_send, ops.post_recv, cmd_fd, async_fd, num_comp_vectors
        }
        ibv_device_attr {
            node_guid, vendor_id, vendor_part_id,
            max_qp, max_qp_wr, device_cap_flags, max_sge, max_sge_rd, max_cqe,
            max_qp_rd_atom, max_res_rd_atom, max_qp_init_rd_atom, atomic_cap, max_mw, max_srq,
            max_srq_wr, max_srq_sge, phys_port_cnt
        }
        ibv_port_attr { state, active_mtu, gid_tbl_len, max_msg_sz, lid, lmc, link_layer, flags }
        ibv_gid_entry { gid, gid_index, port_num, gid_type, ndev_ifindex }
        ibv_async_event { element, event_type }
        ibv_mr { lkey, rkey }
        ibv_mw { rkey }
        ibv_comp_channel { fd }
        ibv_cq { cq_context, cqe }
        ibv_wc {
            wr_id, status, opcode, vendor_err, byte_len, imm_data = __bindgen_anon_1.imm_data,
            qp_num, src_qp, wc_flags, slid
        }
        ibv_ah_attr {
            grh.dgid, grh.sgid_index, grh.hop_limit, grh.traffic_class, dlid, sl, src_path_bits,
            is_global, port_num
        }
        ibv_srq { srq_context }
        ibv_srq_init_attr { srq_context, attr.max_wr, attr.max_sge, attr.srq_limit }
        ibv_qp { qp_num }
        ibv_qp_init_attr {
            send_cq, recv_cq, srq, cap.max_send_wr, cap.max_recv_wr, cap.max_send_sge,
            cap.max_recv_sge, cap.max_inline_data, qp_type
        }
        ibv_qp_attr {
            qp_state, path_mtu, qkey, rq_psn, sq_psn, dest_qp_num, qp_access_flags, ah_attr,
            max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt,
            rnr_retry
        }
        ibv_sge { addr, length, lkey }
        ibv_recv_wr { wr_id, next, sg_list, num_sge }
        ibv_send_wr {
            wr_id, next, sg_list, num_sge, opcode, send_flags,
            imm_data = __bindgen_anon_1.imm_data,
            wr.rdma.remote_addr, wr.rdma.rkey,
            wr.atomic.remote_addr, wr.atomic.compare_add, wr.atomic.swap, wr.atomic.rkey,
            wr.ud.ah, wr.ud.remote_qpn, wr.ud.remote_qkey,
            bind_mw.mw = __bindgen_anon_2.bind_mw.mw,
            bind_mw.rkey = __bindgen_anon_2.bind_mw.rkey,
            bind_mw.bind_info = __bindgen_anon_2.bind_mw.bind_info
        }
        ibv_mw_bind_info { mr, addr, length, mw_access_flags }
        ibv_sa_path_rec { mtu }
        rdma_event_channel { fd }
        rdma_cm_id {
            verbs, context, port_num, route.path_rec, route.num_paths,
            route.addr.src_addr = route.addr.__bindgen_anon_1,
            route.addr.dst_addr = route.addr.__bindgen_anon_2
        }
        rdma_conn_param {
            private_data, private_data_len, responder_resources, initiator_depth, flow_control,
            retry_count, rnr_retry_count, srq, qp_num
        }
        rdma_cm_event { id, listen_id, event, status, param.conn }
    };
    // Callers' segments are handed to the device as they are.
    use crate::Segment;
    facts.extend([
        ("sizeof(struct ibv_sge)".into(), size_of::<Segment>()),
        ("offsetof(struct ibv_sge, addr)".into(), offset_of!(Segment, address)),
        ("offsetof(struct ibv_sge, length)".into(), offset_of!(Segment, length)),
        ("offsetof(struct ibv_sge, lkey)".into(), offset_of!(Segment, key)),
    ]);
    facts
}

#[test]
#[ignore = "needs a C compiler and the headers of libibverbs and librdmacm"]
fn layout_matches_the_c_compiler() {
    let mut source = String::from("#include <stddef.h>\n#include <rdma/rdma_cma.h>\n");
    for (expression, value) in facts() {
        let claim = format!("{expression} == {value}");
        writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("cc is installed");
    let input = compiler.stdin.take();
    input.unwrap().write_all(source.as_bytes()).unwrap();
    let status = compiler.wait().unwrap();
    assert!(status.success(), "the C compiler disagrees; see above");
}
