"""Whether a point measured what it claims to. docs/audits.md gives each audit's tolerance."""
