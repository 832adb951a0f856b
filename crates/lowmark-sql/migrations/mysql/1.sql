CREATE TABLE IF NOT EXISTS lowmark_offsets (
    id           BIGINT PRIMARY KEY,
    group_name   VARBINARY(255) NOT NULL,
    topic        VARBINARY(249) NOT NULL,
    partition_id BIGINT NOT NULL,
    topic_id     VARBINARY(32),
    generation   BIGINT NOT NULL,
    next_offset  BIGINT NOT NULL CHECK (next_offset >= 0),
    leader_epoch BIGINT NOT NULL,
    UNIQUE KEY lowmark_partition (group_name, topic, partition_id),
    UNIQUE KEY lowmark_generation (generation)
) ENGINE = InnoDB;

-- Outside strict mode a NULL becomes 0, which the CHECK refuses too.
CREATE TABLE IF NOT EXISTS lowmark_done (
    id           BIGINT NOT NULL CHECK (id > 0),
    first_offset BIGINT NOT NULL,
    last_offset  BIGINT NOT NULL,
    leader_epoch BIGINT NOT NULL,
    PRIMARY KEY (id, last_offset, first_offset)
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS lowmark_schema (version BIGINT PRIMARY KEY) ENGINE = InnoDB;

INSERT IGNORE INTO lowmark_schema (version) VALUES (1);
