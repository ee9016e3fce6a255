defaults: [summarisation]
