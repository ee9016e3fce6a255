"""From a config to a job, or to every reason why it cannot work. Nothing is started here."""
