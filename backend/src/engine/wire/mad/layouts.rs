//! The headers and attributes of management datagrams: each field with its width in bits.

use super::field::layout;

layout! {
    /// Only a directed-route SMP has the direction and the two hop fields.
    header {
        BASE_VERSION: 8, CLASS: 8, CLASS_VERSION: 8, METHOD: 8, RETURNING: 1, STATUS: 15,
        HOP_POINTER: 8, HOP_COUNT: 8, TRANSACTION: 64, ATTRIBUTE: 16, RESERVED: 16, MODIFIER: 32,
    }
    smp {
        HEADER: 192, M_KEY: 64, DR_SLID: 16, DR_DLID: 16, RESERVED: 224, DATA: 512,
        INITIAL_PATH: 512, RETURN_PATH: 512,
    }
    /// `LENGTH` is the last segment of the new window in an ACK.
    sa {
        HEADER: 192, RMPP_VERSION: 8, RMPP_TYPE: 8, RESPONSE_TIME: 5, LAST: 1, FIRST: 1, ACTIVE: 1,
        RMPP_STATUS: 8, SEGMENT: 32, LENGTH: 32, SM_KEY: 64, ATTRIBUTE_OFFSET: 16, RESERVED: 16,
        COMPONENT_MASK: 64, DATA: 1600,
    }
    performance { HEADER: 192, RESERVED: 320, DATA: 1536 }

    class_port_info {
        BASE_VERSION: 8, CLASS_VERSION: 8, CAPABILITIES: 16, CAPABILITIES_2: 27, RESPONSE_TIME: 5,
        REDIRECTION: 256, TRAP_ADDRESS: 256,
    }
    /// An SMP has no room for the last field.
    notice {
        IS_GENERIC: 1, TYPE: 7, PRODUCER: 24, TRAP: 16, ISSUER_LID: 16, COUNT: 16, DETAILS: 432,
        ISSUER_GID: 128,
    }
    /// The details of traps 64 to 67.
    gid_trap { RESERVED: 48, GID: 128 }
    /// Those of trap 128.
    link_trap { LID: 16 }
    /// Those of trap 144.
    local_change_trap {
        RESERVED: 16, LID: 16, RESERVED_2: 15, OTHER_CHANGES: 1, CAPABILITIES: 32, RESERVED_3: 15,
        DESCRIPTION_CHANGED: 1,
    }
    inform_info {
        GID: 128, FIRST_LID: 16, LAST_LID: 16, RESERVED: 16, IS_GENERIC: 8, SUBSCRIBE: 8, TYPE: 16,
        TRAP: 16, QP: 24, RESERVED_2: 3, RESPONSE_TIME: 5, RESERVED_3: 8, PRODUCER: 24,
    }

    node_description { TEXT: 512 }
    node_info {
        BASE_VERSION: 8, CLASS_VERSION: 8, NODE_TYPE: 8, PORTS: 8, SYSTEM_GUID: 64, NODE_GUID: 64,
        PORT_GUID: 64, PARTITION_CAP: 16, DEVICE_ID: 16, REVISION: 32, LOCAL_PORT: 8, VENDOR_ID: 24,
    }
    switch_info {
        LINEAR_CAP: 16, RANDOM_CAP: 16, MULTICAST_CAP: 16, LINEAR_TOP: 16, DEFAULT_PORTS: 24,
        LIFE_TIME: 5, PORT_STATE_CHANGE: 1, OPTIMIZED_SL_TO_VL: 2, LIDS_PER_PORT: 16,
        ENFORCEMENT_CAP: 16, CAPABILITIES: 8, RESERVED: 8, MULTICAST_TOP: 16,
    }
    port_info {
        M_KEY: 64, GID_PREFIX: 64, LID: 16, SM_LID: 16, CAPABILITIES: 32, DIAG_CODE: 16,
        M_KEY_LEASE: 16, LOCAL_PORT: 8, WIDTH_ENABLED: 8, WIDTH_SUPPORTED: 8, WIDTH_ACTIVE: 8,
        SPEED_SUPPORTED: 4, STATE: 4, PHYSICAL_STATE: 4, LINK_DOWN_DEFAULT: 4, M_KEY_PROTECT: 2,
        RESERVED: 3, LMC: 3, SPEED_ACTIVE: 4, SPEED_ENABLED: 4, NEIGHBOR_MTU: 4, SM_SL: 4,
        VL_CAP: 4, INIT_TYPE: 4, VL_HIGH_LIMIT: 8, VL_HIGH_CAP: 8, VL_LOW_CAP: 8,
        INIT_TYPE_REPLY: 4, MTU_CAP: 4, VL_STALL_COUNT: 3, HOQ_LIFE: 5, OPERATIONAL_VLS: 4,
        ENFORCE_INBOUND: 1, ENFORCE_OUTBOUND: 1, FILTER_INBOUND: 1, FILTER_OUTBOUND: 1,
        M_KEY_VIOLATIONS: 16, PKEY_VIOLATIONS: 16, QKEY_VIOLATIONS: 16, GUID_CAP: 8,
        CLIENT_REREGISTER: 1, SUPPRESS_TRAPS: 2, SUBNET_TIMEOUT: 5, RESERVED_2: 3, RESPONSE_TIME: 5,
        LOCAL_PHY_ERRORS: 4, OVERRUN_ERRORS: 4, MAX_CREDIT_HINT: 16, RESERVED_3: 8, ROUND_TRIP: 24,
        CAPABILITIES_2: 16, EXT_SPEED_ACTIVE: 4, EXT_SPEED_SUPPORTED: 4, RESERVED_4: 3,
        EXT_SPEED_ENABLED: 5,
    }
    sm_info { GUID: 64, SM_KEY: 64, ACTIVITY: 32, PRIORITY: 4, STATE: 4 }
    /// One block of a table of P_Keys or of forwarding.
    block { ENTRIES: 512 }
    guid_info { A: 64, B: 64, C: 64, D: 64, E: 64, F: 64, G: 64, H: 64 }

    /// What comes before an attribute in the administrator's record of it.
    node_id { LID: 16, RESERVED: 16 }
    port_id { LID: 16, PORT: 8, OPTIONS: 8 }
    linear_id { LID: 16, BLOCK: 16, RESERVED: 32 }
    multicast_id { LID: 16, POSITION: 4, RESERVED: 3, BLOCK: 9, RESERVED_2: 32 }
    guid_id { LID: 16, BLOCK: 8, RESERVED: 8, RESERVED_2: 32 }
    pkey_id { LID: 16, BLOCK: 16, PORT: 8, RESERVED: 24 }
    subscriber_id { GID: 128, NUMBER: 16, RESERVED: 48 }

    link_record { FROM_LID: 16, FROM_PORT: 8, TO_PORT: 8, TO_LID: 16, RESERVED: 16 }
    path_record {
        SERVICE_HIGH: 8, SERVICE_LOW: 56, DGID: 128, SGID: 128, DLID: 16, SLID: 16, RAW: 1,
        RESERVED: 3, FLOW_LABEL: 20, HOP_LIMIT: 8, TRAFFIC_CLASS: 8, REVERSIBLE: 1, PATHS: 7,
        PKEY: 16, QOS_CLASS: 12, SL: 4, MTU_SELECTOR: 2, MTU: 6, RATE_SELECTOR: 2, RATE: 6,
        LIFE_SELECTOR: 2, LIFE: 6, PREFERENCE: 8, RESERVED_2: 48,
    }
    member_record {
        MGID: 128, PORT_GID: 128, QKEY: 32, MLID: 16, MTU_SELECTOR: 2, MTU: 6, TRAFFIC_CLASS: 8,
        PKEY: 16, RATE_SELECTOR: 2, RATE: 6, LIFE_SELECTOR: 2, LIFE: 6, SL: 4, FLOW_LABEL: 20,
        HOP_LIMIT: 8, SCOPE: 4, JOIN_STATE: 4, PROXY: 1, RESERVED: 23,
    }
    service_record {
        ID: 64, GID: 128, PKEY: 16, RESERVED: 16, LEASE: 32, KEY: 128, NAME: 512,
        B0: 8, B1: 8, B2: 8, B3: 8, B4: 8, B5: 8, B6: 8, B7: 8,
        B8: 8, B9: 8, B10: 8, B11: 8, B12: 8, B13: 8, B14: 8, B15: 8,
        H0: 16, H1: 16, H2: 16, H3: 16, H4: 16, H5: 16, H6: 16, H7: 16,
        W0: 32, W1: 32, W2: 32, W3: 32, D0: 64, D1: 64,
    }

    port_counters {
        RESERVED: 8, PORT: 8, SELECT: 16, SYMBOL_ERRORS: 16, RECOVERIES: 8, LINK_DOWNED: 8,
        RECEIVE_ERRORS: 48, XMIT_DISCARDS: 16, OTHER_ERRORS: 64, XMIT_DATA: 32, RCV_DATA: 32,
        XMIT_PACKETS: 32, RCV_PACKETS: 32,
    }
    port_counters_extended {
        RESERVED: 8, PORT: 8, SELECT: 16, RESERVED_2: 32, XMIT_DATA: 64, RCV_DATA: 64,
        XMIT_PACKETS: 64, RCV_PACKETS: 64,
    }
}

const _: () = assert!(
    smp::BYTES == 256
        && sa::BYTES == 256
        && performance::BYTES == 256
        && class_port_info::BYTES == 72
        && notice::BYTES == 80
        && inform_info::BYTES == 36
        && node_info::BYTES == 40
        && switch_info::BYTES == 20
        && port_info::BYTES == 64
        && path_record::BYTES == 64
        && member_record::BYTES == 52
        && service_record::BYTES == 176
        && port_counters::BYTES == 40
);
