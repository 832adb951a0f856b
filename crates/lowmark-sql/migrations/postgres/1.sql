CREATE TABLE IF NOT EXISTS lowmark_offsets (
    id           BIGINT PRIMARY KEY,
    group_name   TEXT COLLATE "C" NOT NULL,
    topic        TEXT COLLATE "C" NOT NULL,
    partition_id BIGINT NOT NULL,
    topic_id     TEXT,
    generation   BIGINT NOT NULL,
    next_offset  BIGINT NOT NULL CHECK (next_offset >= 0),
    leader_epoch BIGINT NOT NULL,
    CONSTRAINT lowmark_partition UNIQUE (group_name, topic, partition_id),
    CONSTRAINT lowmark_generation UNIQUE (generation)
);

CREATE TABLE IF NOT EXISTS lowmark_done (
    id           BIGINT NOT NULL,
    first_offset BIGINT NOT NULL,
    last_offset  BIGINT NOT NULL,
    leader_epoch BIGINT NOT NULL,
    PRIMARY KEY (id, last_offset, first_offset)
);

CREATE TABLE IF NOT EXISTS lowmark_schema (version BIGINT PRIMARY KEY);

INSERT INTO lowmark_schema (version) VALUES (1) ON CONFLICT DO NOTHING;
