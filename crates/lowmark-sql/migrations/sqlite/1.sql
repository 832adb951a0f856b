CREATE TABLE IF NOT EXISTS lowmark_offsets (
    id           INTEGER PRIMARY KEY,
    group_name   TEXT NOT NULL,
    topic        TEXT NOT NULL,
    partition_id INTEGER NOT NULL,
    topic_id     TEXT,
    generation   INTEGER NOT NULL UNIQUE,
    next_offset  INTEGER NOT NULL CHECK (next_offset >= 0),
    leader_epoch INTEGER NOT NULL,
    UNIQUE (group_name, topic, partition_id)
);

CREATE TABLE IF NOT EXISTS lowmark_done (
    id           INTEGER NOT NULL,
    first_offset INTEGER NOT NULL,
    last_offset  INTEGER NOT NULL,
    leader_epoch INTEGER NOT NULL,
    PRIMARY KEY (id, last_offset, first_offset)
) WITHOUT ROWID;

CREATE TABLE IF NOT EXISTS lowmark_schema (version INTEGER PRIMARY KEY);

INSERT INTO lowmark_schema (version) VALUES (1) ON CONFLICT DO NOTHING;
