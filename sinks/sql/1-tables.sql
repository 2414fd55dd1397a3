-- Every write may be repeated, so every table folds equal keys together and the views read FINAL.
-- Tables that hold erasable data delete replaced parts at once, which is safe because merges are synced.

-- Ordered by the trace's start: a trace is one range, and new parts do not overlap old ones.
CREATE TABLE IF NOT EXISTS event_rows (
    started DateTime64(6, 'UTC') CODEC(Delta, ZSTD),
    trace_id String CODEC(ZSTD),
    seq UInt64 CODEC(Delta, ZSTD),
    writer FixedString(8) CODEC(ZSTD),
    position UInt64 CODEC(Delta, ZSTD),
    time DateTime64(6, 'UTC') CODEC(Delta, ZSTD),
    kind LowCardinality(String),
    agent LowCardinality(String),
    tool LowCardinality(String),
    verdict LowCardinality(String),
    flags UInt8,
    salt String,
    detail String CODEC(ZSTD),
    content String CODEC(ZSTD),
    previous FixedString(32) CODEC(NONE),
    commitment FixedString(32) CODEC(NONE),
    user_id String CODEC(ZSTD),
    session String CODEC(ZSTD),
    run_first UInt64 CODEC(ZSTD),
    key_id LowCardinality(String),
    recovered UInt8,
    signature String,
    findings String CODEC(ZSTD),
    -- The content's ASCII words, for the dashboard's search. JSON's escapes of white space part words too.
    words String ALIAS lower(replaceRegexpAll(content, '\\\\[nrt]|[^\\x00-\\x7f]+', ' ')),
    INDEX by_word words TYPE tokenbf_v1(65536, 3, 0) GRANULARITY 8,
    INDEX by_trace trace_id TYPE bloom_filter(0.001) GRANULARITY 8,
    INDEX by_user user_id TYPE bloom_filter(0.001) GRANULARITY 8,
    INDEX by_session session TYPE bloom_filter(0.001) GRANULARITY 8,
    INDEX by_names (agent, tool, verdict) TYPE bloom_filter(0.001) GRANULARITY 64,
    INDEX by_time time TYPE minmax GRANULARITY 8
) ENGINE = ReplacingMergeTree ORDER BY (started, trace_id, seq)
SETTINGS index_granularity = 1024, fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 0, cleanup_delay_period = 1, max_cleanup_delay_period = 1,
    cleanup_delay_period_random_add = 0;

-- Workers write the trace's growth; the sequencer writes its seal as (size, log index, root, faults).
CREATE TABLE IF NOT EXISTS trace_rows (
    trace_id String CODEC(ZSTD),
    started SimpleAggregateFunction(max, DateTime64(6, 'UTC')) CODEC(ZSTD),
    agent SimpleAggregateFunction(max, String) CODEC(ZSTD),
    user_id SimpleAggregateFunction(max, String) CODEC(ZSTD),
    session SimpleAggregateFunction(max, String) CODEC(ZSTD),
    events SimpleAggregateFunction(max, UInt64) CODEC(ZSTD),
    partition SimpleAggregateFunction(max, UInt32) CODEC(ZSTD),
    seal SimpleAggregateFunction(max, Tuple(UInt64, UInt64, String, String)) CODEC(ZSTD)
) ENGINE = AggregatingMergeTree ORDER BY trace_id
SETTINGS index_granularity = 1024, fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 0, cleanup_delay_period = 1, max_cleanup_delay_period = 1,
    cleanup_delay_period_random_add = 0;

CREATE TABLE IF NOT EXISTS violation_rows (
    id String CODEC(ZSTD),
    trace_id String CODEC(ZSTD),
    seq UInt64,
    time DateTime64(6, 'UTC'),
    policy_id LowCardinality(String),
    effect LowCardinality(String),
    blocked Bool,
    reason String CODEC(ZSTD),
    source LowCardinality(String),
    notify Array(String),
    tool LowCardinality(String),
    agent LowCardinality(String),
    session String CODEC(ZSTD),
    user_id String CODEC(ZSTD),
    stored DateTime64(6, 'UTC') DEFAULT now64(6),
    INDEX by_trace trace_id TYPE bloom_filter(0.001) GRANULARITY 1,
    INDEX by_stored stored TYPE minmax GRANULARITY 1
) ENGINE = ReplacingMergeTree ORDER BY (time, id)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 0, cleanup_delay_period = 1, max_cleanup_delay_period = 1,
    cleanup_delay_period_random_add = 0;

CREATE TABLE IF NOT EXISTS log_rows (
    idx UInt64 CODEC(Delta, ZSTD),
    topic_offset UInt64 CODEC(Delta, ZSTD),
    logged DateTime64(6, 'UTC') CODEC(Delta, ZSTD),
    statement String CODEC(ZSTD),
    key_id LowCardinality(String),
    signature String,
    nodes String,
    kind LowCardinality(String) ALIAS JSONExtractString(statement, 'type'),
    trace_id String ALIAS JSONExtractString(statement, 'trace_id'),
    INDEX by_kind JSONExtractString(statement, 'type') TYPE set(8) GRANULARITY 1,
    INDEX by_trace JSONExtractString(statement, 'trace_id') TYPE bloom_filter(0.001) GRANULARITY 1
) ENGINE = ReplacingMergeTree ORDER BY idx
SETTINGS index_granularity = 1024, fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- The note is part of the key, so two different checkpoints of one size would both stay visible.
CREATE TABLE IF NOT EXISTS checkpoint_rows (
    size UInt64,
    note String CODEC(ZSTD),
    time DateTime64(6, 'UTC')
) ENGINE = ReplacingMergeTree ORDER BY (size, note)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

CREATE TABLE IF NOT EXISTS receipt_rows (
    size UInt64,
    anchor String,
    kind String,
    receipt String CODEC(ZSTD),
    time DateTime64(6, 'UTC')
) ENGINE = ReplacingMergeTree ORDER BY (size, anchor, time)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

CREATE TABLE IF NOT EXISTS policy_rows (
    digest String,
    text String CODEC(ZSTD)
) ENGINE = ReplacingMergeTree ORDER BY digest
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

CREATE TABLE IF NOT EXISTS rejected_rows (
    id String,
    time DateTime64(6, 'UTC'),
    reason String,
    origin String,
    trace_id String,
    record String CODEC(ZSTD)
) ENGINE = ReplacingMergeTree ORDER BY id
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 0, cleanup_delay_period = 1, max_cleanup_delay_period = 1,
    cleanup_delay_period_random_add = 0;

-- How far into the log each export has got.
CREATE TABLE IF NOT EXISTS export_rows (
    name String,
    next_idx UInt64
) ENGINE = ReplacingMergeTree(next_idx) ORDER BY name;
