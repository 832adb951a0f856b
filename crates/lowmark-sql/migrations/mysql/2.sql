-- MySQL has no ADD COLUMN IF NOT EXISTS, and commits each ALTER by itself. So each one is chosen
-- by a query, and a script that was interrupted can run again.
SELECT IF(count(*) > 0, 'DO 0', 'ALTER TABLE lowmark_offsets
    ADD COLUMN checkpoint     LONGBLOB,
    ADD COLUMN checkpoint_end BIGINT NOT NULL DEFAULT 0,
    ADD COLUMN save_serial    BIGINT NOT NULL DEFAULT 0') INTO @lowmark_alter
FROM information_schema.columns
WHERE table_schema = database() AND table_name = 'lowmark_offsets' AND column_name = 'save_serial';
PREPARE lowmark_alter FROM @lowmark_alter;
EXECUTE lowmark_alter;

SELECT IF(count(*) > 0, 'DO 0', 'ALTER TABLE lowmark_done
    ADD COLUMN save_serial BIGINT NOT NULL DEFAULT 0') INTO @lowmark_alter
FROM information_schema.columns
WHERE table_schema = database() AND table_name = 'lowmark_done' AND column_name = 'save_serial';
PREPARE lowmark_alter FROM @lowmark_alter;
EXECUTE lowmark_alter;
DEALLOCATE PREPARE lowmark_alter;

INSERT IGNORE INTO lowmark_schema (version) VALUES (2);
