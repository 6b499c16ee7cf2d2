"""What clients speak. An API parses into `smg.request.Request`, names its encoder, and knows no engine."""
