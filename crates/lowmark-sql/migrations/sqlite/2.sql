ALTER TABLE lowmark_offsets ADD COLUMN checkpoint TEXT;
ALTER TABLE lowmark_offsets ADD COLUMN checkpoint_end INTEGER NOT NULL DEFAULT 0;
ALTER TABLE lowmark_offsets ADD COLUMN save_serial INTEGER NOT NULL DEFAULT 0;

ALTER TABLE lowmark_done ADD COLUMN save_serial INTEGER NOT NULL DEFAULT 0;

INSERT INTO lowmark_schema (version) VALUES (2) ON CONFLICT DO NOTHING;
