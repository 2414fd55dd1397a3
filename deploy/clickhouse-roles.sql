-- Least-privilege roles for the database `execproof`. Run this as an administrator, then for example:
--   CREATE USER worker IDENTIFIED BY '...' DEFAULT ROLE execproof_worker

-- query, show, verify, export, status, serve, Grafana
CREATE ROLE IF NOT EXISTS execproof_reader;
GRANT SELECT ON execproof.* TO execproof_reader;

-- worker, rebuild, anchor: it can add rows, but cannot change or remove any
CREATE ROLE IF NOT EXISTS execproof_worker;
GRANT SELECT, INSERT ON execproof.* TO execproof_worker;

-- erase, rejected replay and drop, and workers that apply retention_days
CREATE ROLE IF NOT EXISTS execproof_eraser;
GRANT SELECT, INSERT, ALTER UPDATE, ALTER DELETE ON execproof.* TO execproof_eraser;
GRANT SELECT ON system.mutations TO execproof_eraser;
GRANT SELECT ON system.parts TO execproof_eraser;

-- the first command after an installation or upgrade, which creates and migrates the tables
CREATE ROLE IF NOT EXISTS execproof_owner;
GRANT SELECT, INSERT, CREATE DATABASE, CREATE TABLE, CREATE VIEW, DROP VIEW, DROP TABLE, ALTER TABLE ON execproof.* TO execproof_owner;
