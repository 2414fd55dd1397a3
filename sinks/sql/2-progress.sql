-- How far the workers had got in Kafka at each of their looks. Records leave Kafka by these times.
CREATE TABLE IF NOT EXISTS progress_rows (
    topic_ids String,
    time DateTime64(6, 'UTC'),
    stored Array(UInt64),
    ends Array(UInt64),
    chunks_end UInt64,
    trouble String
) ENGINE = ReplacingMergeTree ORDER BY (topic_ids, time);
