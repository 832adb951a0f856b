-- A handler's commit locks the tables in this order too.
ALTER TABLE lowmark_done ADD COLUMN IF NOT EXISTS save_serial BIGINT NOT NULL DEFAULT 0;

ALTER TABLE lowmark_offsets
    ADD COLUMN IF NOT EXISTS checkpoint     TEXT,
    ADD COLUMN IF NOT EXISTS checkpoint_end BIGINT NOT NULL DEFAULT 0,
    ADD COLUMN IF NOT EXISTS save_serial    BIGINT NOT NULL DEFAULT 0;

INSERT INTO lowmark_schema (version) VALUES (2) ON CONFLICT DO NOTHING;
