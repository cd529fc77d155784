openapi: 3.1.0
info:
  title: xingserve
  description: An OpenAI-compatible inference server for Xing4.0-29B-A4B and its relatives
  license:
    name: Apache-2.0
    identifier: Apache-2.0
  version: 0.1.0
paths:
  /apply-template:
    post:
      tags:
      - Tokens
      summary: Show a conversation's prompt
      operationId: apply_template
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ConversationFields'
            examples:
              plain:
                value:
                  messages:
                  - role: user
                    content: Why is the sky blue?
        required: true
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Rendered'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '403':
          description: A web page of another origin has sent it
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '408':
          description: The body did not arrive in time
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '413':
          description: The body is too large
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '500':
          description: The model or the server has failed
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /completion:
    post:
      tags:
      - Completions
      summary: Continue a text, in llama-server's form
      operationId: complete_natively
      requestBody:
        content:
          application/json:
            schema:
              allOf:
              - type: object
                required:
                - prompt
                properties:
                  add_special_tokens:
                    type:
                    - boolean
                    - 'null'
                    description: '`false` adds no BOS to a prompt that is text.'
                  prompt:
                    $ref: '#/components/schemas/Prompts'
              - type: object
                properties:
                  n_probs:
                    type: integer
                    description: Alternatives to report with each token; 0 reports nothing. A number in `logprobs` means the same.
                    minimum: 0
                  post_sampling_probs:
                    type: boolean
                    description: |-
                      Reports the probabilities that the sampler chain leaves, instead of the model's own
                      log-probabilities.
                  response_fields:
                    type: array
                    items:
                      type: string
                    description: The only fields to return in a choice's last object. `a/b` is the member `b` of `a`.
                    uniqueItems: true
                  return_tokens:
                    type: boolean
                    description: Fills `tokens` in an unstreamed reply.
              - $ref: '#/components/schemas/GenerationFields'
              - $ref: '#/components/schemas/SamplerFields'
              - $ref: '#/components/schemas/ConstraintFields'
              description: The groups of fields that a generating route reads from its body.
            examples:
              plain:
                value:
                  prompt: Why is the sky blue?
                  max_tokens: 64
              streamed:
                value:
                  prompt: Why is the sky blue?
                  max_tokens: 64
                  stream: true
        required: true
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/NativeReplies'
            text/event-stream:
              schema:
                type: object
                required:
                - data
                properties:
                  data:
                    anyOf:
                    - type: string
                      contentMediaType: application/json
                      contentSchema:
                        $ref: '#/components/schemas/Selection'
                    - type: string
                      contentMediaType: application/json
                      contentSchema:
                        $ref: '#/components/schemas/ApiError'
                    - type: string
                      enum:
                      - '[DONE]'
                  event:
                    type: string
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '403':
          description: A web page of another origin has sent it
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '408':
          description: The body did not arrive in time
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '413':
          description: The body is too large
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '500':
          description: The model or the server has failed
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /detokenize:
    post:
      tags:
      - Tokens
      summary: Turn tokens into text
      operationId: detokenize
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/DetokenizeRequest'
            examples:
              plain:
                value:
                  tokens:
                  - 300
                  - 301
        required: true
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Detokenized'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '403':
          description: A web page of another origin has sent it
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '408':
          description: The body did not arrive in time
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '413':
          description: The body is too large
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '500':
          description: The model or the server has failed
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /embeddings:
    post:
      tags:
      - Embeddings and reranking
      summary: Embed texts, in llama-server's form
      operationId: embed_natively
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/EmbeddingFields'
            examples:
              plain:
                value:
                  input: Why is the sky blue?
        required: true
      responses:
        '200':
          content:
            application/json:
              schema:
                type: array
                items:
                  $ref: '#/components/schemas/NativeEmbedding'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '403':
          description: A web page of another origin has sent it
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '408':
          description: The body did not arrive in time
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '413':
          description: The body is too large
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '500':
          description: The model or the server has failed
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /health:
    get:
      tags:
      - Models and status
      summary: Check that the server is ready
      operationId: health
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Health'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
  /infill:
    post:
      tags:
      - Completions
      summary: Fill in code at a cursor
      operationId: infill
      requestBody:
        content:
          application/json:
            schema:
              allOf:
              - type: object
                required:
                - input_prefix
                - input_suffix
                properties:
                  input_extra:
                    type: array
                    items:
                      $ref: '#/components/schemas/Snippet'
                    description: Snippets from other files.
                  input_prefix:
                    type: string
                    description: The code before the cursor's line.
                  input_suffix:
                    type: string
                  prompt:
                    type: string
                    description: The cursor's line, up to the cursor.
              - type: object
                properties:
                  n_probs:
                    type: integer
                    description: Alternatives to report with each token; 0 reports nothing. A number in `logprobs` means the same.
                    minimum: 0
                  post_sampling_probs:
                    type: boolean
                    description: |-
                      Reports the probabilities that the sampler chain leaves, instead of the model's own
                      log-probabilities.
                  response_fields:
                    type: array
                    items:
                      type: string
                    description: The only fields to return in a choice's last object. `a/b` is the member `b` of `a`.
                    uniqueItems: true
                  return_tokens:
                    type: boolean
                    description: Fills `tokens` in an unstreamed reply.
              - $ref: '#/components/schemas/GenerationFields'
              - $ref: '#/components/schemas/SamplerFields'
              - $ref: '#/components/schemas/ConstraintFields'
              description: The groups of fields that a generating route reads from its body.
            examples:
              plain:
                value:
                  input_prefix: |
                    def add(a, b):
                  input_suffix: |2+

                  max_tokens: 64
              streamed:
                value:
                  input_prefix: |
                    def add(a, b):
                  input_suffix: |2+

                  max_tokens: 64
                  stream: true
        required: true
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/NativeReplies'
            text/event-stream:
              schema:
                type: object
                required:
                - data
                properties:
                  data:
                    anyOf:
                    - type: string
                      contentMediaType: application/json
                      contentSchema:
                        $ref: '#/components/schemas/Selection'
                    - type: string
                      contentMediaType: application/json
                      contentSchema:
                        $ref: '#/components/schemas/ApiError'
                    - type: string
                      enum:
                      - '[DONE]'
                  event:
                    type: string
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '403':
          description: A web page of another origin has sent it
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '408':
          description: The body did not arrive in time
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '413':
          description: The body is too large
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '500':
          description: The model or the server has failed
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /metrics:
    get:
      tags:
      - Models and status
      summary: Get the metrics, in Prometheus's format
      operationId: metrics
      responses:
        '200':
          content:
            text/plain:
              schema:
                type: string
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /model_info:
    get:
      tags:
      - Models and status
      summary: Identify the model to a router
      description: How SGLang's router discovers a worker. Also at `/server_info`.
      operationId: model_info
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ModelInfo'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /models/load:
    post:
      tags:
      - Models and status
      summary: Load one of several models, and wait until it is ready
      operationId: load
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ModelField'
            examples:
              plain:
                value:
                  model: my-model
        required: true
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Success'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '403':
          description: A web page of another origin has sent it
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '408':
          description: The body did not arrive in time
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '413':
          description: The body is too large
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '500':
          description: The model or the server has failed
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /models/unload:
    post:
      tags:
      - Models and status
      summary: Unload one of several models, once it has answered its requests
      operationId: unload
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ModelField'
            examples:
              plain:
                value:
                  model: my-model
        required: true
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Success'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '403':
          description: A web page of another origin has sent it
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '408':
          description: The body did not arrive in time
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '413':
          description: The body is too large
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '500':
          description: The model or the server has failed
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /props:
    get:
      tags:
      - Models and status
      summary: Get the model's settings and defaults
      operationId: props
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Props'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /slots:
    get:
      tags:
      - Models and status
      summary: Show what each slot is doing
      operationId: slots
      parameters:
      - name: fail_on_no_slot
        in: query
        required: false
        schema:
          type: integer
          format: int32
          minimum: 0
      responses:
        '200':
          content:
            application/json:
              schema:
                type: array
                items:
                  $ref: '#/components/schemas/Slot'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /tokenize:
    post:
      tags:
      - Tokens
      summary: Turn text into tokens
      operationId: tokenize
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/TokenizeRequest'
            examples:
              plain:
                value:
                  content: Why is the sky blue?
        required: true
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Tokenized'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '403':
          description: A web page of another origin has sent it
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '408':
          description: The body did not arrive in time
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '413':
          description: The body is too large
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '500':
          description: The model or the server has failed
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /tokenizer_info:
    get:
      tags:
      - Tokens
      summary: Get the special tokens and the chat template
      operationId: tokenizer_info
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/TokenizerInfo'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /v1/chat/completions:
    post:
      tags:
      - Chat
      summary: Answer a conversation
      operationId: chat
      requestBody:
        content:
          application/json:
            schema:
              allOf:
              - allOf:
                - type: object
                  required:
                  - messages
                  properties:
                    add_generation_prompt:
                      type:
                      - boolean
                      - 'null'
                    continue_final_message:
                      type:
                      - boolean
                      - 'null'
                      description: By default, true when the last message is an assistant's text.
                    function_call:
                      description: The older form of `tool_choice`.
                    functions:
                      type: array
                      items:
                        type: object
                        additionalProperties: {}
                        propertyNames:
                          type: string
                      description: The older form of `tools`. With it alone, a call comes back as `function_call`.
                    messages:
                      type: array
                      items:
                        $ref: '#/components/schemas/Message'
                    parallel_tool_calls:
                      type:
                      - boolean
                      - 'null'
                    tool_choice:
                      description: '`auto`, `none`, `required`, or `{"type": "function", "function": {"name": …}}`.'
                    tools:
                      type: array
                      items:
                        type: object
                        additionalProperties: {}
                        propertyNames:
                          type: string
                      description: |-
                        Each is `{"type": "function", "function": {name, description, parameters, strict}}`, or
                        `{"type": "custom", "custom": {name, description, format}}`.
                - type: object
                  properties:
                    include_reasoning:
                      type:
                      - boolean
                      - 'null'
                      description: '`false` leaves the reasoning out of the reply.'
                    logprobs:
                      type: boolean
                    n_probs:
                      type: integer
                      description: llama-server's form of `logprobs` and `top_logprobs` in one; 0 asks for none.
                      minimum: 0
                    reasoning_format:
                      oneOf:
                      - $ref: '#/components/schemas/ReasoningFormat'
                      - type: 'null'
                    top_logprobs:
                      type:
                      - integer
                      - 'null'
                      minimum: 0
                    verbose:
                      type:
                      - boolean
                      - 'null'
                      description: Adds `__verbose` to the reply.
                - $ref: '#/components/schemas/GenerationFields'
                - $ref: '#/components/schemas/SamplerFields'
                - $ref: '#/components/schemas/ConstraintFields'
                description: The groups of fields that a generating route reads from its body.
              - $ref: '#/components/schemas/ReasoningFields'
              description: The same for chat completions, which has fields of its own as well.
            examples:
              plain:
                value:
                  messages:
                  - role: user
                    content: Why is the sky blue?
                  max_tokens: 64
              streamed:
                value:
                  messages:
                  - role: user
                    content: Why is the sky blue?
                  max_tokens: 64
                  stream: true
        required: true
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Reply_ChatChoice'
            text/event-stream:
              schema:
                type: object
                required:
                - data
                properties:
                  data:
                    anyOf:
                    - type: string
                      contentMediaType: application/json
                      contentSchema:
                        $ref: '#/components/schemas/Reply_ChatChunkChoice'
                    - type: string
                      contentMediaType: application/json
                      contentSchema:
                        $ref: '#/components/schemas/ApiError'
                    - type: string
                      enum:
                      - '[DONE]'
                  event:
                    type: string
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '403':
          description: A web page of another origin has sent it
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '408':
          description: The body did not arrive in time
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '413':
          description: The body is too large
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '500':
          description: The model or the server has failed
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /v1/chat/completions/input_tokens:
    post:
      tags:
      - Chat
      summary: Count a conversation's tokens
      operationId: chat_input_tokens
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ConversationFields'
            examples:
              plain:
                value:
                  messages:
                  - role: user
                    content: Why is the sky blue?
        required: true
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/InputTokens'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '403':
          description: A web page of another origin has sent it
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '408':
          description: The body did not arrive in time
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '413':
          description: The body is too large
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '500':
          description: The model or the server has failed
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /v1/completions:
    post:
      tags:
      - Completions
      summary: Continue a text
      operationId: complete
      requestBody:
        content:
          application/json:
            schema:
              allOf:
              - type: object
                required:
                - prompt
                properties:
                  add_special_tokens:
                    type:
                    - boolean
                    - 'null'
                    description: '`false` adds no BOS to a prompt that is text.'
                  prompt:
                    $ref: '#/components/schemas/Prompts'
              - type: object
                properties:
                  best_of:
                    type:
                    - integer
                    - 'null'
                    description: Not supported above `n`.
                    minimum: 0
                  echo:
                    type: boolean
                    description: Repeats the prompt before the completion, with its log-probabilities if those are asked for.
                  logprobs:
                    oneOf:
                    - $ref: '#/components/schemas/Alternatives'
                    - type: 'null'
                  n_probs:
                    type: integer
                    description: llama-server's name for `logprobs`, where 0 asks for none.
                    minimum: 0
                  suffix:
                    type:
                    - string
                    - 'null'
                    description: The text after the completion, for a model that has tokens for infill.
              - $ref: '#/components/schemas/GenerationFields'
              - $ref: '#/components/schemas/SamplerFields'
              - $ref: '#/components/schemas/ConstraintFields'
              description: The groups of fields that a generating route reads from its body.
            examples:
              plain:
                value:
                  prompt: Why is the sky blue?
                  max_tokens: 64
              streamed:
                value:
                  prompt: Why is the sky blue?
                  max_tokens: 64
                  stream: true
        required: true
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Reply_CompletionChoice'
            text/event-stream:
              schema:
                type: object
                required:
                - data
                properties:
                  data:
                    anyOf:
                    - type: string
                      contentMediaType: application/json
                      contentSchema:
                        $ref: '#/components/schemas/Reply_CompletionChoice'
                    - type: string
                      contentMediaType: application/json
                      contentSchema:
                        $ref: '#/components/schemas/ApiError'
                    - type: string
                      enum:
                      - '[DONE]'
                  event:
                    type: string
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '403':
          description: A web page of another origin has sent it
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '408':
          description: The body did not arrive in time
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '413':
          description: The body is too large
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '500':
          description: The model or the server has failed
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /v1/embeddings:
    post:
      tags:
      - Embeddings and reranking
      summary: Embed texts
      operationId: embed
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/EmbeddingFields'
            examples:
              plain:
                value:
                  input: Why is the sky blue?
        required: true
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/EmbeddingList'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '403':
          description: A web page of another origin has sent it
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '408':
          description: The body did not arrive in time
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '413':
          description: The body is too large
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '500':
          description: The model or the server has failed
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /v1/messages:
    post:
      tags:
      - Messages
      summary: Answer a conversation, in Anthropic's form
      operationId: create_message
      requestBody:
        content:
          application/json:
            schema:
              allOf:
              - $ref: '#/components/schemas/MessagesFields'
              - type: object
                required:
                - messages
                properties:
                  messages:
                    type: array
                    items:
                      $ref: '#/components/schemas/BlockMessage'
                  system:
                    description: A string, or an array of text blocks.
                  tool_choice:
                    description: A `type` of `auto`, `any`, `none`, or `tool` with a `name`; `disable_parallel_tool_use`.
                  tools:
                    type: array
                    items: {}
                    description: Hosted tools, which Anthropic's servers would run, are skipped.
              - $ref: '#/components/schemas/GenerationFields'
              - $ref: '#/components/schemas/SamplerFields'
              - $ref: '#/components/schemas/ConstraintFields'
              description: The groups of fields that a generating route reads from its body.
            examples:
              plain:
                value:
                  messages:
                  - role: user
                    content: Why is the sky blue?
                  max_tokens: 64
              streamed:
                value:
                  messages:
                  - role: user
                    content: Why is the sky blue?
                  max_tokens: 64
                  stream: true
        required: true
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessageObject'
            text/event-stream:
              schema:
                type: object
                required:
                - data
                properties:
                  data:
                    anyOf:
                    - type: string
                      contentMediaType: application/json
                      contentSchema:
                        type: object
                    - type: string
                      contentMediaType: application/json
                      contentSchema:
                        $ref: '#/components/schemas/ApiError'
                    - type: string
                      enum:
                      - '[DONE]'
                  event:
                    type: string
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
        '403':
          description: A web page of another origin has sent it
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
        '408':
          description: The body did not arrive in time
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
        '413':
          description: The body is too large
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
        '500':
          description: The model or the server has failed
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
      security:
      - key: []
      - {}
  /v1/messages/count_tokens:
    post:
      tags:
      - Messages
      summary: Count a conversation's tokens, in Anthropic's form
      operationId: count_tokens
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/MessagesFields'
            examples:
              plain:
                value:
                  messages:
                  - role: user
                    content: Why is the sky blue?
        required: true
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/TokenCount'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
        '403':
          description: A web page of another origin has sent it
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
        '408':
          description: The body did not arrive in time
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
        '413':
          description: The body is too large
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
        '500':
          description: The model or the server has failed
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/MessagesError'
      security:
      - key: []
      - {}
  /v1/models:
    get:
      tags:
      - Models and status
      summary: List the models
      operationId: models
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ModelList'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /v1/models/{id}:
    get:
      tags:
      - Models and status
      summary: Describe a model
      description: With one model, any id gives it, just as any `model` in a request does.
      operationId: model
      parameters:
      - name: id
        in: path
        required: true
        schema:
          type: string
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ListedModel'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /v1/rerank:
    post:
      tags:
      - Embeddings and reranking
      summary: Rank documents by how well they answer a query
      operationId: rerank
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/RerankFields'
            examples:
              plain:
                value:
                  query: Why is the sky blue?
                  documents:
                  - Air scatters light.
                  - Cats purr.
        required: true
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Ranking'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '403':
          description: A web page of another origin has sent it
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '408':
          description: The body did not arrive in time
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '413':
          description: The body is too large
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '500':
          description: The model or the server has failed
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /v1/responses:
    post:
      tags:
      - Responses
      summary: Create a response
      operationId: respond
      requestBody:
        content:
          application/json:
            schema:
              allOf:
              - $ref: '#/components/schemas/ResponsesFields'
              - type: object
                required:
                - input
                properties:
                  input:
                    description: A string, or an array of items.
                  instructions:
                    type:
                    - string
                    - 'null'
                  parallel_tool_calls:
                    type:
                    - boolean
                    - 'null'
                  previous_response_id:
                    type:
                    - string
                    - 'null'
                    description: Puts that response's input and output before `input`. Its instructions and tools do not carry over.
                  store:
                    type:
                    - boolean
                    - 'null'
                    description: Whether the server keeps the response, for later requests to link to; by default true.
                  tool_choice: {}
                  tools:
                    type: array
                    items: {}
                    description: Of type `function`, `custom`, `namespace` or `tool_search`. Hosted tools are skipped.
              - $ref: '#/components/schemas/GenerationFields'
              - $ref: '#/components/schemas/SamplerFields'
              - $ref: '#/components/schemas/ConstraintFields'
              description: The groups of fields that a generating route reads from its body.
            examples:
              plain:
                value:
                  input: Why is the sky blue?
                  max_tokens: 64
              streamed:
                value:
                  input: Why is the sky blue?
                  max_tokens: 64
                  stream: true
        required: true
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ResponseObject'
            text/event-stream:
              schema:
                type: object
                required:
                - data
                properties:
                  data:
                    anyOf:
                    - type: string
                      contentMediaType: application/json
                      contentSchema:
                        type: object
                    - type: string
                      contentMediaType: application/json
                      contentSchema:
                        $ref: '#/components/schemas/ApiError'
                    - type: string
                      enum:
                      - '[DONE]'
                  event:
                    type: string
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '403':
          description: A web page of another origin has sent it
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '408':
          description: The body did not arrive in time
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '413':
          description: The body is too large
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '500':
          description: The model or the server has failed
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /v1/responses/input_tokens:
    post:
      tags:
      - Responses
      summary: Count the tokens of a response's input
      operationId: input_tokens
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ResponsesFields'
            examples:
              plain:
                value:
                  input: Why is the sky blue?
        required: true
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/InputTokens'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '403':
          description: A web page of another origin has sent it
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '408':
          description: The body did not arrive in time
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '413':
          description: The body is too large
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '500':
          description: The model or the server has failed
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /v1/responses/{id}:
    get:
      tags:
      - Responses
      summary: Get a stored response
      operationId: get_response
      parameters:
      - name: id
        in: path
        required: true
        schema:
          type: string
      responses:
        '200':
          content:
            application/json:
              schema:
                type: object
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
    delete:
      tags:
      - Responses
      summary: Delete a stored response
      operationId: delete_response
      parameters:
      - name: id
        in: path
        required: true
        schema:
          type: string
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Deletion'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
  /v1/responses/{id}/input_items:
    get:
      tags:
      - Responses
      summary: List a stored response's input, earlier turns included
      operationId: list_input
      parameters:
      - name: id
        in: path
        required: true
        schema:
          type: string
      - name: after
        in: query
        description: The id of the item after which the page starts.
        required: false
        schema:
          type: string
      - name: limit
        in: query
        description: From 1 to 100; by default 20.
        required: false
        schema:
          type: integer
          minimum: 0
      - name: order
        in: query
        description: '`asc`, or by default `desc`.'
        required: false
        schema:
          type: string
      responses:
        '200':
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ItemList'
        '400':
          description: The request is invalid, or past a limit
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '401':
          description: The API key is missing or wrong
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '404':
          description: There is no such model or response
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '501':
          description: The model cannot do this
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
        '503':
          description: Loading, full or shutting down; see Retry-After
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ApiError'
      security:
      - key: []
      - {}
components:
  schemas:
    Alternatives:
      oneOf:
      - type: integer
        minimum: 0
      - type: boolean
    ApiError:
      type: object
      required:
      - error
      properties:
        error:
          $ref: '#/components/schemas/ErrorDetail'
    BlockMessage:
      type: object
      required:
      - role
      properties:
        clear_at:
          type:
          - string
          - 'null'
          description: With `next_user_message`, a system message is left out once a user message follows it.
        content:
          description: A string, or an array of blocks.
        output_config:
          description: A system message's `effort` holds until the next user message.
        role:
          $ref: '#/components/schemas/Role'
    Callee:
      type: object
      required:
      - call_id
      - name
      properties:
        call_id:
          type: string
        name:
          type: string
        namespace:
          type:
          - string
          - 'null'
    ChatCall:
      type: object
      description: In a stream, only a call's first chunk has its id, type and name.
      properties:
        custom:
          oneOf:
          - $ref: '#/components/schemas/ChatCustom'
          - type: 'null'
        function:
          oneOf:
          - $ref: '#/components/schemas/ChatFunction'
          - type: 'null'
        id:
          type:
          - string
          - 'null'
        index:
          type:
          - integer
          - 'null'
          minimum: 0
        type:
          type:
          - string
          - 'null'
    ChatChoice:
      type: object
      required:
      - index
      - message
      properties:
        finish_reason:
          type:
          - string
          - 'null'
        index:
          type: integer
          minimum: 0
        logprobs:
          oneOf:
          - $ref: '#/components/schemas/ChatLogprobs'
          - type: 'null'
        message:
          $ref: '#/components/schemas/ChatMessage'
    ChatChunkChoice:
      type: object
      required:
      - index
      - delta
      properties:
        delta:
          $ref: '#/components/schemas/ChatMessage'
        finish_reason:
          type:
          - string
          - 'null'
        index:
          type: integer
          minimum: 0
        logprobs:
          oneOf:
          - $ref: '#/components/schemas/ChatLogprobs'
          - type: 'null'
    ChatCustom:
      type: object
      required:
      - input
      properties:
        input:
          type: string
        name:
          type:
          - string
          - 'null'
    ChatFields:
      type: object
      properties:
        include_reasoning:
          type:
          - boolean
          - 'null'
          description: '`false` leaves the reasoning out of the reply.'
        logprobs:
          type: boolean
        n_probs:
          type: integer
          description: llama-server's form of `logprobs` and `top_logprobs` in one; 0 asks for none.
          minimum: 0
        reasoning_format:
          oneOf:
          - $ref: '#/components/schemas/ReasoningFormat'
          - type: 'null'
        top_logprobs:
          type:
          - integer
          - 'null'
          minimum: 0
        verbose:
          type:
          - boolean
          - 'null'
          description: Adds `__verbose` to the reply.
    ChatFunction:
      type: object
      required:
      - arguments
      properties:
        arguments:
          type: string
        name:
          type:
          - string
          - 'null'
    ChatLogprobs:
      type: object
      required:
      - content
      properties:
        content:
          type: array
          items:
            $ref: '#/components/schemas/RankedLogprob'
          description: 'For the answer''s tokens: its text, its tool calls and its end token.'
        reasoning_content:
          type: array
          items:
            $ref: '#/components/schemas/RankedLogprob'
          description: For the reasoning's tokens, its tags included.
        refusal:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/RankedLogprob'
          description: Always null.
    ChatMessage:
      type: object
      description: A whole message, or what a chunk adds to it.
      properties:
        content:
          type:
          - string
          - 'null'
        function_call:
          oneOf:
          - $ref: '#/components/schemas/ChatFunction'
          - type: 'null'
        reasoning:
          type:
          - string
          - 'null'
        reasoning_content:
          type:
          - string
          - 'null'
        refusal:
          type:
          - string
          - 'null'
          description: Always null, since a refusal comes as ordinary content. Only a first chunk has it.
        role:
          type:
          - string
          - 'null'
        tool_calls:
          type: array
          items:
            $ref: '#/components/schemas/ChatCall'
    CompletionChoice:
      type: object
      required:
      - index
      - text
      properties:
        finish_reason:
          type:
          - string
          - 'null'
        index:
          type: integer
          minimum: 0
        logprobs:
          oneOf:
          - $ref: '#/components/schemas/ParallelLogprobs'
          - type: 'null'
        text:
          type: string
    CompletionDetails:
      type: object
      required:
      - reasoning_tokens
      properties:
        reasoning_tokens:
          type: integer
          minimum: 0
    ConstraintFields:
      type: object
      description: Structured output. Only one of these fields may ask for it.
      properties:
        ebnf:
          type:
          - string
          - 'null'
          description: SGLang's name for `grammar`.
        grammar:
          type:
          - string
          - 'null'
          description: GBNF, or llguidance's Lark.
        guided_choice:
          type:
          - array
          - 'null'
          items:
            type: string
          description: vLLM's older name for `structured_outputs.choice`.
        guided_grammar:
          type:
          - string
          - 'null'
          description: vLLM's older name for `structured_outputs.grammar`.
        guided_json:
          description: vLLM's older name for `structured_outputs.json`.
        guided_regex:
          type:
          - string
          - 'null'
          description: vLLM's older name for `structured_outputs.regex`.
        json_schema:
          description: A JSON schema, or its text.
        output_config:
          oneOf:
          - type: object
            properties:
              format:
                description: A `type` of `text`, `json_object`, or `json_schema` with `schema`.
          - type: 'null'
          description: Where the Messages API has it.
        output_format:
          description: The older name of `output_config.format`.
        regex:
          type:
          - string
          - 'null'
          description: A regular expression that the whole answer must match.
        response_format:
          description: |-
            OpenAI's chat form: a `type` of `text`, `json_object`, or `json_schema` with
            `json_schema.schema`. With `json_schema.strict`, a keyword that cannot be enforced is an
            error; otherwise it is ignored.
        structured_outputs:
          oneOf:
          - type: object
            properties:
              choice:
                type:
                - array
                - 'null'
                items:
                  type: string
                description: The answer is one of these texts.
              grammar:
                type:
                - string
                - 'null'
                description: GBNF, or llguidance's Lark.
              json:
                description: A JSON schema, or its text.
              json_object:
                type:
                - boolean
                - 'null'
                description: '`true` allows any JSON object.'
              regex:
                type:
                - string
                - 'null'
          - type: 'null'
          description: vLLM's form. Give one of its members.
        text:
          oneOf:
          - type: object
            properties:
              format:
                description: A `type` of `text`, `json_object`, or `json_schema` with `schema`.
          - type: 'null'
          description: Where the Responses API has it.
    ContentBlock:
      oneOf:
      - type: object
        required:
        - thinking
        - signature
        - type
        properties:
          signature:
            type: string
          thinking:
            type: string
          type:
            type: string
            enum:
            - thinking
      - type: object
        required:
        - text
        - type
        properties:
          text:
            type: string
          type:
            type: string
            enum:
            - text
      - type: object
        description: 'If the call was cut off, `input` is `{"arguments": TEXT}`, with the text so far.'
        required:
        - id
        - name
        - input
        - type
        properties:
          id:
            type: string
          input:
            type: object
          name:
            type: string
          type:
            type: string
            enum:
            - tool_use
    ConversationFields:
      type: object
      required:
      - messages
      properties:
        add_generation_prompt:
          type:
          - boolean
          - 'null'
        continue_final_message:
          type:
          - boolean
          - 'null'
          description: By default, true when the last message is an assistant's text.
        function_call:
          description: The older form of `tool_choice`.
        functions:
          type: array
          items:
            type: object
            additionalProperties: {}
            propertyNames:
              type: string
          description: The older form of `tools`. With it alone, a call comes back as `function_call`.
        messages:
          type: array
          items:
            $ref: '#/components/schemas/Message'
        parallel_tool_calls:
          type:
          - boolean
          - 'null'
        tool_choice:
          description: '`auto`, `none`, `required`, or `{"type": "function", "function": {"name": …}}`.'
        tools:
          type: array
          items:
            type: object
            additionalProperties: {}
            propertyNames:
              type: string
          description: |-
            Each is `{"type": "function", "function": {name, description, parameters, strict}}`, or
            `{"type": "custom", "custom": {name, description, format}}`.
    CustomCall:
      type: object
      properties:
        input:
          description: The raw text.
        name:
          type:
          - string
          - 'null'
    Deletion:
      type: object
      required:
      - id
      - object
      - deleted
      properties:
        deleted:
          type: boolean
        id:
          type: string
        object:
          type: string
    DetokenizeRequest:
      type: object
      required:
      - tokens
      properties:
        tokens:
          type: array
          items:
            type: integer
            format: int32
            minimum: 0
    Detokenized:
      type: object
      description: The same text under both names.
      required:
      - content
      - prompt
      properties:
        content:
          type: string
        prompt:
          type: string
    Document:
      oneOf:
      - type: string
      - type: object
        required:
        - text
        properties:
          text:
            type: string
    Effort:
      type: string
      enum:
      - auto
      - none
      - minimal
      - low
      - medium
      - high
      - xhigh
      - max
    EmbeddingFields:
      type: object
      properties:
        content:
          oneOf:
          - $ref: '#/components/schemas/EmbeddingInputs'
            description: llama-server's name for `input`.
          - type: 'null'
        dimensions:
          type:
          - integer
          - 'null'
          description: Keeps only the first so many values, before normalising. That suits only a model that was trained for it.
          minimum: 0
        embd_normalize:
          type:
          - integer
          - 'null'
          format: int32
          description: The p-norm to divide by; 2 gives unit length, and -1 leaves the vector as it is.
        encoding_format:
          oneOf:
          - $ref: '#/components/schemas/EncodingFormat'
          - type: 'null'
        input:
          oneOf:
          - $ref: '#/components/schemas/EmbeddingInputs'
          - type: 'null'
    EmbeddingInput:
      oneOf:
      - type: string
      - type: array
        items:
          $ref: '#/components/schemas/InputPiece'
        description: These are joined. Special tokens are added only around the first, if it is text.
      - type: object
        required:
        - prompt_string
        properties:
          prompt_string:
            type: string
      - type: object
        description: The texts are joined.
        required:
        - content
        properties:
          content:
            type: array
            items:
              $ref: '#/components/schemas/TextPart'
    EmbeddingInputs:
      oneOf:
      - type: array
        items:
          $ref: '#/components/schemas/EmbeddingInput'
      - $ref: '#/components/schemas/EmbeddingInput'
      description: An array with no token id of its own is a list of inputs, so that form is tried first.
    EmbeddingList:
      type: object
      required:
      - object
      - data
      - model
      - usage
      properties:
        data:
          type: array
          items:
            $ref: '#/components/schemas/EmbeddingObject'
        model:
          type: string
        object:
          type: string
        usage:
          $ref: '#/components/schemas/InputUsage'
    EmbeddingObject:
      type: object
      required:
      - object
      - index
      - embedding
      properties:
        embedding:
          $ref: '#/components/schemas/Vector'
        index:
          type: integer
          minimum: 0
        object:
          type: string
    EncodingFormat:
      type: string
      enum:
      - float
      - base64
    ErrorDetail:
      type: object
      required:
      - message
      - type
      properties:
        code:
          type:
          - string
          - 'null'
        message:
          type: string
        n_ctx:
          type:
          - integer
          - 'null'
          minimum: 0
        n_prompt_tokens:
          type:
          - integer
          - 'null'
          minimum: 0
        param:
          type:
          - string
          - 'null'
          description: The request field at fault.
        type:
          type: string
    FunctionCall:
      type: object
      properties:
        arguments:
          description: An object, or its JSON text.
        name:
          type:
          - string
          - 'null'
    GenerationFields:
      type: object
      properties:
        cache_prompt:
          type:
          - boolean
          - 'null'
          description: '`false` computes the whole prompt afresh, and reuses no prefix from the KV cache.'
        cache_salt:
          type: string
          description: Cached prefixes are shared only among requests with the same API key and the same salt.
        ignore_eos:
          type: boolean
        include_stop_str_in_output:
          type: boolean
        logit_bias:
          oneOf:
          - $ref: '#/components/schemas/LogitBias'
          - type: 'null'
        max_completion_tokens:
          type:
          - integer
          - 'null'
          format: int64
          description: |-
            Most tokens to generate; -1 leaves the limit to the server. `max_tokens`,
            `max_output_tokens` and `n_predict` mean the same, and the first of the four that is given
            counts.
        max_output_tokens:
          type:
          - integer
          - 'null'
          format: int64
        max_tokens:
          type:
          - integer
          - 'null'
          format: int64
        min_tokens:
          type:
          - integer
          - 'null'
          description: Until this many tokens have been generated, stop tokens are banned and stop strings ignored.
          minimum: 0
        n:
          type:
          - integer
          - 'null'
          description: Choices per prompt. Choice `i` is sampled with `seed + i`.
          minimum: 0
        n_cmpl:
          type:
          - integer
          - 'null'
          description: llama-server's name for `n`.
          minimum: 0
        n_indent:
          type: integer
          format: int64
          description: Ends the text at a later line that has fewer spaces or tabs in front than this.
        n_predict:
          type:
          - integer
          - 'null'
          format: int64
        return_progress:
          type: boolean
          description: Sends `prompt_progress` in a stream during the prefill.
        skip_special_tokens:
          type:
          - boolean
          - 'null'
          description: '`false` shows control tokens, such as role markers, in the text.'
        stop:
          oneOf:
          - $ref: '#/components/schemas/Strings'
          - type: 'null'
        stop_sequences:
          oneOf:
          - $ref: '#/components/schemas/Strings'
          - type: 'null'
        stop_token_ids:
          type: array
          items:
            type: integer
            format: int32
            minimum: 0
        stream:
          type: boolean
        stream_options:
          oneOf:
          - $ref: '#/components/schemas/StreamOptions'
          - type: 'null'
        t_max_predict_ms:
          type: integer
          format: int64
          description: After so many milliseconds of generating, the text ends with its next line break but the first.
        timings_per_token:
          type: boolean
          description: Puts `timings` in every chunk of a stream.
    Health:
      type: object
      required:
      - status
      properties:
        status:
          type: string
    InputPiece:
      oneOf:
      - type: integer
        format: int32
        minimum: 0
      - type: string
    InputTokens:
      type: object
      description: The reply of OpenAI's routes that only count a prompt's tokens.
      required:
      - object
      - input_tokens
      properties:
        input_tokens:
          type: integer
          minimum: 0
        object:
          type: string
    InputUsage:
      type: object
      required:
      - prompt_tokens
      - total_tokens
      properties:
        prompt_tokens:
          type: integer
          minimum: 0
        total_tokens:
          type: integer
          minimum: 0
    Item:
      allOf:
      - $ref: '#/components/schemas/ItemBody'
      - type: object
        required:
        - id
        - status
        properties:
          id:
            type: string
          status:
            type: string
    ItemBody:
      oneOf:
      - type: object
        required:
        - summary
        - content
        - type
        properties:
          content:
            type: array
            items: {}
          summary:
            type: array
            items: {}
          type:
            type: string
            enum:
            - reasoning
      - type: object
        required:
        - role
        - content
        - type
        properties:
          content:
            type: array
            items: {}
          role:
            type: string
          type:
            type: string
            enum:
            - message
      - allOf:
        - $ref: '#/components/schemas/Callee'
        - type: object
          required:
          - arguments
          properties:
            arguments:
              type: string
        - type: object
          required:
          - type
          properties:
            type:
              type: string
              enum:
              - function_call
      - allOf:
        - $ref: '#/components/schemas/Callee'
        - type: object
          required:
          - input
          properties:
            input:
              type: string
        - type: object
          required:
          - type
          properties:
            type:
              type: string
              enum:
              - custom_tool_call
      - type: object
        required:
        - call_id
        - execution
        - arguments
        - type
        properties:
          arguments: {}
          call_id:
            type: string
          execution:
            type: string
          type:
            type: string
            enum:
            - tool_search_call
    ItemList:
      type: object
      required:
      - object
      - data
      - has_more
      properties:
        data:
          type: array
          items: {}
        first_id: {}
        has_more:
          type: boolean
        last_id: {}
        object:
          type: string
    ListedModel:
      allOf:
      - type: object
        required:
        - id
        - aliases
        - object
        - created
        - owned_by
        - max_model_len
        - task
        - meta
        properties:
          aliases:
            type: array
            items:
              type: string
          created:
            type: integer
            format: int64
          id:
            type: string
          max_model_len:
            type: integer
            description: Most tokens in one request, prompt and output together.
            minimum: 0
          meta:
            $ref: '#/components/schemas/ModelFacts'
          object:
            type: string
          owned_by:
            type: string
          task:
            $ref: '#/components/schemas/ModelTask'
      - type: object
        required:
        - type
        - display_name
        - created_at
        - lifecycle
        - max_input_tokens
        - max_tokens
        properties:
          capabilities:
            description: Always null, as are the next three.
          created_at:
            type: string
            description: The epoch, which Anthropic uses for an unknown release date.
          deprecated_at:
            type:
            - string
            - 'null'
          display_name:
            type: string
          lifecycle:
            type: string
          line:
            type:
            - string
            - 'null'
          max_input_tokens:
            type: integer
            minimum: 0
          max_tokens:
            type: integer
            description: Most tokens that a request can generate.
            minimum: 0
          retires_at:
            type:
            - string
            - 'null'
          type:
            type: string
      description: Both protocols have this route, so a model has Anthropic's fields beside OpenAI's.
    LogitBias:
      oneOf:
      - type: object
        additionalProperties: {}
        propertyNames:
          type: string
      - type: array
        items:
          type: array
          items: {}
      description: A token is an id or text; a bias is a number, or `false` for a ban.
    Message:
      type: object
      required:
      - role
      properties:
        audio: {}
        content:
          description: A string, or an array of text parts.
        function_call:
          oneOf:
          - $ref: '#/components/schemas/FunctionCall'
          - type: 'null'
        name:
          type:
          - string
          - 'null'
        reasoning:
          type:
          - string
          - 'null'
        reasoning_content:
          type:
          - string
          - 'null'
        refusal:
          type:
          - string
          - 'null'
        role:
          $ref: '#/components/schemas/Role'
        tool_call_id:
          type:
          - string
          - 'null'
        tool_calls:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/ToolCall'
    MessageObject:
      type: object
      required:
      - id
      - type
      - role
      - model
      - content
      - usage
      properties:
        container:
          description: Always null.
        content:
          type: array
          items:
            $ref: '#/components/schemas/ContentBlock'
        id:
          type: string
        model:
          type: string
        role:
          type: string
        stop_details:
          description: Always null.
        stop_reason:
          type:
          - string
          - 'null'
        stop_sequence:
          type:
          - string
          - 'null'
        type:
          type: string
        usage:
          $ref: '#/components/schemas/MessageUsage'
    MessageUsage:
      type: object
      description: The three counts of input tokens add up to the prompt's length.
      required:
      - input_tokens
      - cache_read_input_tokens
      - cache_creation_input_tokens
      - output_tokens
      properties:
        cache_creation_input_tokens:
          type: integer
          minimum: 0
        cache_read_input_tokens:
          type: integer
          minimum: 0
        input_tokens:
          type: integer
          minimum: 0
        output_tokens:
          type: integer
          minimum: 0
    MessagesError:
      type: object
      required:
      - type
      - error
      properties:
        error:
          description: Its `type` and `message`.
        type:
          type: string
    MessagesFields:
      type: object
      required:
      - messages
      properties:
        messages:
          type: array
          items:
            $ref: '#/components/schemas/BlockMessage'
        system:
          description: A string, or an array of text blocks.
        tool_choice:
          description: A `type` of `auto`, `any`, `none`, or `tool` with a `name`; `disable_parallel_tool_use`.
        tools:
          type: array
          items: {}
          description: Hosted tools, which Anthropic's servers would run, are skipped.
    ModelFacts:
      type: object
      required:
      - n_ctx
      - n_ctx_train
      - n_vocab
      - n_embd
      - n_params
      - size
      properties:
        n_ctx:
          type: integer
          description: The same as `max_model_len`.
          minimum: 0
        n_ctx_train:
          type: integer
          minimum: 0
        n_embd:
          type: integer
          minimum: 0
        n_params:
          type: integer
          minimum: 0
        n_vocab:
          type: integer
          minimum: 0
        size:
          type: integer
          description: Bytes of weights.
          minimum: 0
    ModelField:
      type: object
      required:
      - model
      properties:
        model:
          type: string
    ModelInfo:
      type: object
      required:
      - model_path
      - served_model_name
      - is_generation
      properties:
        is_generation:
          type: boolean
        model_path:
          type: string
        served_model_name:
          type: string
    ModelList:
      type: object
      description: OpenAI's list, and Anthropic's page.
      required:
      - object
      - data
      - has_more
      - first_id
      - last_id
      properties:
        data:
          type: array
          items:
            $ref: '#/components/schemas/ListedModel'
        first_id:
          type: string
        has_more:
          type: boolean
        last_id:
          type: string
        object:
          type: string
    ModelTask:
      type: string
      description: What a model was made for.
      enum:
      - generate
      - embed
      - rerank
    NativeEmbedding:
      type: object
      required:
      - index
      - embedding
      properties:
        embedding:
          type: array
          items:
            type: array
            items:
              type: number
              format: float
          description: One vector, or with `--pooling none` one for each token.
        index:
          type: integer
          minimum: 0
    NativeReplies:
      oneOf:
      - $ref: '#/components/schemas/Selection'
      - type: array
        items:
          $ref: '#/components/schemas/Selection'
        description: For several prompts or choices.
    ParallelLogprobs:
      type: object
      description: The first token of a prompt has no probability, so its entries are null.
      required:
      - tokens
      - token_logprobs
      - top_logprobs
      - text_offset
      properties:
        text_offset:
          type: array
          items:
            type: integer
            minimum: 0
          description: Each token's offset in characters of `text`.
        token_logprobs:
          type: array
          items:
            type:
            - number
            - 'null'
            format: float
        tokens:
          type: array
          items:
            type: string
        top_logprobs:
          type: array
          items:
            type:
            - object
            - 'null'
            additionalProperties:
              type: number
              format: float
            propertyNames:
              type: string
    Probabilities:
      oneOf:
      - $ref: '#/components/schemas/RankedLogprob'
      - allOf:
        - $ref: '#/components/schemas/TokenProb'
        - type: object
          required:
          - top_probs
          properties:
            top_probs:
              type: array
              items:
                $ref: '#/components/schemas/TokenProb'
    PromptDetails:
      type: object
      required:
      - cached_tokens
      properties:
        cached_tokens:
          type: integer
          minimum: 0
    PromptObject:
      type: object
      description: llama-server's form for a text with media. Only one without media can be read.
      required:
      - prompt_string
      properties:
        multimodal_data:
          type: array
          items:
            type: string
        prompt_string:
          type: string
    PromptPart:
      oneOf:
      - type: integer
        format: int32
        minimum: 0
      - type: string
    PromptProgress:
      type: object
      required:
      - total
      - cache
      - processed
      - time_ms
      properties:
        cache:
          type: integer
          minimum: 0
        processed:
          type: integer
          description: Includes the tokens that were found in the KV cache.
          minimum: 0
        time_ms:
          type: integer
          format: int64
          minimum: 0
        total:
          type: integer
          minimum: 0
    Prompts:
      oneOf:
      - type: array
        items:
          $ref: '#/components/schemas/RawPrompt'
      - $ref: '#/components/schemas/RawPrompt'
      description: An array with no token id of its own is a list of prompts, so that form is tried first.
    Props:
      type: object
      required:
      - default_generation_settings
      - total_slots
      - model_alias
      - model_path
      - chat_template
      - chat_template_caps
      - modalities
      - build_info
      - is_sleeping
      properties:
        build_info:
          type: string
        chat_template:
          type: string
        chat_template_caps:
          description: |-
            Whether the template itself renders tools and tool calls. If not, the server writes them
            into the messages.
        default_generation_settings:
          description: '`n_ctx`, and in `params` the defaults for what a request does not set.'
        is_sleeping:
          type: boolean
        modalities: {}
        model_alias:
          type: string
        model_path:
          type: string
        total_slots:
          type: integer
          minimum: 0
    RankedDocument:
      type: object
      required:
      - index
      - relevance_score
      properties:
        document:
          oneOf:
          - $ref: '#/components/schemas/Document'
          - type: 'null'
        index:
          type: integer
          minimum: 0
        relevance_score:
          type: number
          format: float
    RankedLogprob:
      allOf:
      - $ref: '#/components/schemas/TokenLogprob'
      - type: object
        required:
        - top_logprobs
        properties:
          top_logprobs:
            type: array
            items:
              $ref: '#/components/schemas/TokenLogprob'
    RankedText:
      type: object
      required:
      - index
      - score
      properties:
        index:
          type: integer
          minimum: 0
        score:
          type: number
          format: float
        text:
          type:
          - string
          - 'null'
    Ranking:
      oneOf:
      - type: object
        required:
        - model
        - object
        - usage
        - results
        properties:
          model:
            type: string
          object:
            type: string
          results:
            type: array
            items:
              $ref: '#/components/schemas/RankedDocument'
          usage:
            $ref: '#/components/schemas/InputUsage'
      - type: array
        items:
          $ref: '#/components/schemas/RankedText'
      description: The best result comes first.
    RawPrompt:
      oneOf:
      - type: string
      - type: array
        items:
          $ref: '#/components/schemas/PromptPart'
        description: These are joined. BOS is added only if the first is text.
      - $ref: '#/components/schemas/PromptObject'
    ReasoningFields:
      type: object
      properties:
        chat_template_kwargs:
          type: object
          description: Variables for the template, such as `enable_thinking`.
          additionalProperties: {}
          propertyNames:
            type: string
        enable_thinking:
          type:
          - boolean
          - 'null'
        output_config:
          description: 'Anthropic''s form: an object with `effort`.'
        reasoning:
          description: An object with `effort`, `enabled` or `max_tokens`.
        reasoning_budget_tokens:
          type:
          - integer
          - 'null'
          format: int64
          description: |-
            Most tokens of reasoning; -1 for no limit. `thinking_budget_tokens` and
            `thinking_token_budget` mean the same.
        reasoning_effort:
          oneOf:
          - $ref: '#/components/schemas/Effort'
          - type: 'null'
        thinking:
          description: 'Anthropic''s form: a `type` of `enabled`, `adaptive` or `disabled`, and `budget_tokens`.'
        thinking_budget_tokens:
          type:
          - integer
          - 'null'
          format: int64
        thinking_token_budget:
          type:
          - integer
          - 'null'
          format: int64
    ReasoningFormat:
      type: string
      enum:
      - auto
      - deepseek
      - vllm
      - none
    Rendered:
      type: object
      required:
      - prompt
      properties:
        prompt:
          type: string
    Reply_ChatChoice:
      type: object
      required:
      - id
      - object
      - created
      - model
      - system_fingerprint
      - choices
      properties:
        __verbose:
          description: 'With `verbose`: the `prompt` and the `generation_settings`. In a stream, the first chunk has it.'
        choices:
          type: array
          items:
            type: object
            required:
            - index
            - message
            properties:
              finish_reason:
                type:
                - string
                - 'null'
              index:
                type: integer
                minimum: 0
              logprobs:
                oneOf:
                - $ref: '#/components/schemas/ChatLogprobs'
                - type: 'null'
              message:
                $ref: '#/components/schemas/ChatMessage'
        created:
          type: integer
          format: int64
          description: Seconds since 1970.
        id:
          type: string
        model:
          type: string
        object:
          type: string
        prompt_progress:
          oneOf:
          - $ref: '#/components/schemas/PromptProgress'
          - type: 'null'
        system_fingerprint:
          type: string
        timings:
          oneOf:
          - $ref: '#/components/schemas/Timings'
          - type: 'null'
        usage:
          oneOf:
          - $ref: '#/components/schemas/Usage'
          - type: 'null'
    Reply_ChatChunkChoice:
      type: object
      required:
      - id
      - object
      - created
      - model
      - system_fingerprint
      - choices
      properties:
        __verbose:
          description: 'With `verbose`: the `prompt` and the `generation_settings`. In a stream, the first chunk has it.'
        choices:
          type: array
          items:
            type: object
            required:
            - index
            - delta
            properties:
              delta:
                $ref: '#/components/schemas/ChatMessage'
              finish_reason:
                type:
                - string
                - 'null'
              index:
                type: integer
                minimum: 0
              logprobs:
                oneOf:
                - $ref: '#/components/schemas/ChatLogprobs'
                - type: 'null'
        created:
          type: integer
          format: int64
          description: Seconds since 1970.
        id:
          type: string
        model:
          type: string
        object:
          type: string
        prompt_progress:
          oneOf:
          - $ref: '#/components/schemas/PromptProgress'
          - type: 'null'
        system_fingerprint:
          type: string
        timings:
          oneOf:
          - $ref: '#/components/schemas/Timings'
          - type: 'null'
        usage:
          oneOf:
          - $ref: '#/components/schemas/Usage'
          - type: 'null'
    Reply_CompletionChoice:
      type: object
      required:
      - id
      - object
      - created
      - model
      - system_fingerprint
      - choices
      properties:
        __verbose:
          description: 'With `verbose`: the `prompt` and the `generation_settings`. In a stream, the first chunk has it.'
        choices:
          type: array
          items:
            type: object
            required:
            - index
            - text
            properties:
              finish_reason:
                type:
                - string
                - 'null'
              index:
                type: integer
                minimum: 0
              logprobs:
                oneOf:
                - $ref: '#/components/schemas/ParallelLogprobs'
                - type: 'null'
              text:
                type: string
        created:
          type: integer
          format: int64
          description: Seconds since 1970.
        id:
          type: string
        model:
          type: string
        object:
          type: string
        prompt_progress:
          oneOf:
          - $ref: '#/components/schemas/PromptProgress'
          - type: 'null'
        system_fingerprint:
          type: string
        timings:
          oneOf:
          - $ref: '#/components/schemas/Timings'
          - type: 'null'
        usage:
          oneOf:
          - $ref: '#/components/schemas/Usage'
          - type: 'null'
    RerankFields:
      type: object
      required:
      - query
      properties:
        documents:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/Document'
        query:
          $ref: '#/components/schemas/Document'
        return_documents:
          type:
          - boolean
          - 'null'
          description: Whether results repeat their `documents`; by default true.
        return_text:
          type:
          - boolean
          - 'null'
          description: The same for `texts`; by default false.
        texts:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/Document'
          description: In place of `documents`, for a reply that is a bare list.
        top_n:
          type:
          - integer
          - 'null'
          description: How many of the best to return; by default all.
          minimum: 0
    ResponseObject:
      type: object
      required:
      - id
      - object
      - created_at
      - status
      - model
      - output
      properties:
        completed_at:
          type:
          - integer
          - 'null'
          format: int64
        created_at:
          type: integer
          format: int64
        error: {}
        id:
          type: string
        incomplete_details: {}
        model:
          type: string
        object:
          type: string
        output:
          type: array
          items:
            $ref: '#/components/schemas/Item'
        status:
          type: string
          description: '`in_progress`, `completed`, `incomplete` or `failed`.'
        usage: {}
      additionalProperties:
        description: The request's settings, echoed.
    ResponsesFields:
      type: object
      required:
      - input
      properties:
        input:
          description: A string, or an array of items.
        instructions:
          type:
          - string
          - 'null'
        parallel_tool_calls:
          type:
          - boolean
          - 'null'
        previous_response_id:
          type:
          - string
          - 'null'
          description: Puts that response's input and output before `input`. Its instructions and tools do not carry over.
        store:
          type:
          - boolean
          - 'null'
          description: Whether the server keeps the response, for later requests to link to; by default true.
        tool_choice: {}
        tools:
          type: array
          items: {}
          description: Of type `function`, `custom`, `namespace` or `tool_search`. Hosted tools are skipped.
    Role:
      type: string
      enum:
      - system
      - user
      - assistant
      - tool
    SamplerFields:
      type: object
      properties:
        adaptive_decay:
          type:
          - number
          - 'null'
          format: float
          description: '[default: 0.9]'
        adaptive_target:
          type:
          - number
          - 'null'
          format: float
          description: 'The probability that adaptive_p aims at; below 0 is off [default: -1]'
        dry_allowed_length:
          type:
          - integer
          - 'null'
          description: '[default: 2]'
          minimum: 0
        dry_base:
          type:
          - number
          - 'null'
          format: float
          description: '[default: 1.75]'
        dry_multiplier:
          type:
          - number
          - 'null'
          format: float
          description: '0 is off [default: 0]'
        dry_penalty_last_n:
          type:
          - integer
          - 'null'
          format: int64
          description: 'Tokens that DRY looks back over; -1 for all [default: 64]'
        dry_sequence_breakers:
          type:
          - array
          - 'null'
          items:
            type: string
          description: 'Text that no repeat reaches across, or none [default: newline : " *]'
        dynatemp_exponent:
          type:
          - number
          - 'null'
          format: float
          description: '[default: 1]'
        dynatemp_range:
          type:
          - number
          - 'null'
          format: float
          description: 'How far entropy may move the temperature, up or down [default: 0]'
        frequency_penalty:
          type:
          - number
          - 'null'
          format: float
          description: '[default: 0]'
        min_keep:
          type:
          - integer
          - 'null'
          description: Candidates that typical, top-p, min-p and XTC must leave.
          minimum: 0
        min_p:
          type:
          - number
          - 'null'
          format: float
          description: '0 is off [default: 0.05]'
        mirostat:
          type:
          - integer
          - 'null'
          format: int64
          description: '1 or 2 replaces the chain with that version of mirostat [default: 0]'
        mirostat_eta:
          type:
          - number
          - 'null'
          format: float
          description: '[default: 0.1]'
        mirostat_tau:
          type:
          - number
          - 'null'
          format: float
          description: '[default: 5]'
        presence_penalty:
          type:
          - number
          - 'null'
          format: float
          description: '[default: 0]'
        repeat_last_n:
          type:
          - integer
          - 'null'
          format: int64
          description: 'Tokens that the penalties look back over, the prompt included; -1 for all [default: 64]'
        repeat_penalty:
          type:
          - number
          - 'null'
          format: float
          description: '1 is off [default: 1]'
        repetition_penalty:
          type:
          - number
          - 'null'
          format: float
          description: 'vLLM''s form: `repeat_penalty` over the whole context.'
        samplers:
          oneOf:
          - $ref: '#/components/schemas/SamplerOrder'
            description: 'The steps of the chain, in order: names separated by `;`, or their letters [default: edskypmxt]'
          - type: 'null'
        seed:
          type:
          - integer
          - 'null'
          format: int64
          description: '-1 for a random one [default: -1]'
        temperature:
          type:
          - number
          - 'null'
          format: float
          description: '0 picks the likeliest token [default: 0.8]'
        top_k:
          type:
          - integer
          - 'null'
          format: int64
          description: '0 or less is off [default: 40]'
        top_n_sigma:
          type:
          - number
          - 'null'
          format: float
          description: 'Mask logits more than this many standard deviations below the best; 0 or less is off [default: -1]'
        top_p:
          type:
          - number
          - 'null'
          format: float
          description: '1 is off [default: 0.95]'
        typical_p:
          type:
          - number
          - 'null'
          format: float
          description: '1 is off [default: 1]'
        xtc_probability:
          type:
          - number
          - 'null'
          format: float
          description: '0 is off [default: 0]'
        xtc_threshold:
          type:
          - number
          - 'null'
          format: float
          description: '[default: 0.1]'
    SamplerOrder:
      oneOf:
      - type: string
      - type: array
        items:
          type: string
      description: One string of the samplers' names or letters, or an array of their names.
    Selection:
      anyOf:
      - allOf:
        - $ref: '#/components/schemas/Summary'
        - type: object
          required:
          - index
          - content
          - tokens
          - stop
          - tokens_predicted
          - tokens_evaluated
          properties:
            completion_probabilities:
              type:
              - array
              - 'null'
              items:
                $ref: '#/components/schemas/Probabilities'
            content:
              type: string
            index:
              type: integer
              minimum: 0
            prompt_progress:
              oneOf:
              - $ref: '#/components/schemas/PromptProgress'
              - type: 'null'
            stop:
              type: boolean
            timings:
              oneOf:
              - $ref: '#/components/schemas/Timings'
              - type: 'null'
            tokens:
              type: array
              items:
                type: integer
                format: int32
                minimum: 0
            tokens_evaluated:
              type: integer
              minimum: 0
            tokens_predicted:
              type: integer
              minimum: 0
      - type: object
        description: The fields that `response_fields` lists.
    Slot:
      allOf:
      - $ref: '#/components/schemas/Task'
      - type: object
        required:
        - id
        - n_ctx
        - speculative
        - is_processing
        properties:
          id:
            type: integer
            minimum: 0
          is_processing:
            type: boolean
          n_ctx:
            type: integer
            minimum: 0
          speculative:
            type: boolean
      description: |-
        Slots are all alike and keep nothing between requests, so the busy ones are listed first,
        beginning with the caller's own.
    Snippet:
      type: object
      required:
      - text
      properties:
        filename:
          type:
          - string
          - 'null'
        text:
          type: string
    StreamOptions:
      type: object
      properties:
        continuous_usage_stats:
          type:
          - boolean
          - 'null'
          description: Puts the choice's usage so far in every chunk.
        include_usage:
          type:
          - boolean
          - 'null'
    Strings:
      oneOf:
      - type: string
      - type: array
        items:
          type: string
    Success:
      type: object
      required:
      - success
      properties:
        success:
          type: boolean
    Summary:
      type: object
      description: 'These fields come only with `stop: true`.'
      properties:
        generation_settings: {}
        has_new_line:
          type: boolean
        model:
          type: string
        prompt:
          type:
          - string
          - 'null'
          description: The text of the prompt's tokens. It comes only if `response_fields` lists it.
        stop_type:
          type: string
          description: '`eos`, `limit` or `word`.'
        stopping_word:
          type: string
        tokens_cached:
          type: integer
          description: Prompt tokens that were found in the KV cache.
          minimum: 0
        truncated:
          type: boolean
          description: Whether the output ran into the end of the context.
    Task:
      type: object
      description: A slot has none of these if it is idle, or if it runs a request that came with another key.
      properties:
        id_task:
          type: integer
          format: int64
          minimum: 0
        n_prompt_tokens:
          type: integer
          minimum: 0
        next_token:
          description: One object, with `n_decoded` and `n_remain`.
        params: {}
    TextPart:
      type: object
      required:
      - text
      properties:
        text:
          type: string
    Timings:
      type: object
      description: As llama-server reports them.
      required:
      - cache_n
      - prompt_n
      - prompt_ms
      - prompt_per_token_ms
      - prompt_per_second
      - predicted_n
      - predicted_ms
      - predicted_per_token_ms
      - predicted_per_second
      - draft_n
      - draft_n_accepted
      properties:
        cache_n:
          type: integer
          minimum: 0
        draft_n:
          type: integer
          minimum: 0
        draft_n_accepted:
          type: integer
          minimum: 0
        predicted_ms:
          type: number
          format: double
          description: |-
            From the first token to the last. The two rates that follow leave the first token out,
            because it comes from the prefill.
        predicted_n:
          type: integer
          minimum: 0
        predicted_per_second:
          type: number
          format: double
        predicted_per_token_ms:
          type: number
          format: double
        prompt_ms:
          type: number
          format: double
        prompt_n:
          type: integer
          description: Prompt tokens that were computed, and not found in the KV cache.
          minimum: 0
        prompt_per_second:
          type: number
          format: double
        prompt_per_token_ms:
          type: number
          format: double
    Token:
      oneOf:
      - type: integer
        format: int32
        minimum: 0
      - type: object
        required:
        - id
        - piece
        properties:
          id:
            type: integer
            format: int32
            minimum: 0
          piece:
            type: string
      - type: object
        description: For a piece that is not valid UTF-8.
        required:
        - id
        - piece
        properties:
          id:
            type: integer
            format: int32
            minimum: 0
          piece:
            type: array
            items:
              type: integer
              format: int32
              minimum: 0
    TokenCount:
      type: object
      required:
      - input_tokens
      properties:
        input_tokens:
          type: integer
          minimum: 0
    TokenLogprob:
      type: object
      required:
      - id
      - token
      - bytes
      - logprob
      properties:
        bytes:
          type: array
          items:
            type: integer
            format: int32
            minimum: 0
          description: The token's own bytes, which may be part of a character.
        id:
          type: integer
          format: int32
          minimum: 0
        logprob:
          type: number
          format: float
        token:
          type: string
    TokenProb:
      type: object
      required:
      - id
      - token
      - bytes
      - prob
      properties:
        bytes:
          type: array
          items:
            type: integer
            format: int32
            minimum: 0
        id:
          type: integer
          format: int32
          minimum: 0
        prob:
          type: number
          format: float
        token:
          type: string
    TokenizeRequest:
      type: object
      description: The text is `content`, `prompt`, or the rendering of a chat request's `messages`.
      properties:
        add_special:
          type:
          - boolean
          - 'null'
          description: Whether to add BOS where the model wants it. By default only to a `prompt`.
        add_special_tokens:
          type:
          - boolean
          - 'null'
        content:
          type:
          - string
          - 'null'
        parse_special:
          type:
          - boolean
          - 'null'
          description: By default true.
        prompt:
          type:
          - string
          - 'null'
        with_pieces:
          type: boolean
    Tokenized:
      type: object
      required:
      - tokens
      - count
      - max_model_len
      properties:
        count:
          type: integer
          minimum: 0
        max_model_len:
          type: integer
          minimum: 0
        tokens:
          type: array
          items:
            $ref: '#/components/schemas/Token'
    TokenizerInfo:
      type: object
      description: A token that the model does not have is null.
      required:
      - chat_template
      - model_max_length
      properties:
        bos_token:
          type:
          - string
          - 'null'
        chat_template:
          type: string
        eos_token:
          type:
          - string
          - 'null'
        model_max_length:
          type: integer
          minimum: 0
        pad_token:
          type:
          - string
          - 'null'
        unk_token:
          type:
          - string
          - 'null'
    ToolCall:
      type: object
      description: Has either `function` or `custom`.
      properties:
        custom:
          oneOf:
          - $ref: '#/components/schemas/CustomCall'
          - type: 'null'
        function:
          oneOf:
          - $ref: '#/components/schemas/FunctionCall'
          - type: 'null'
        id:
          type:
          - string
          - 'null'
    Usage:
      type: object
      required:
      - prompt_tokens
      - completion_tokens
      - total_tokens
      - prompt_tokens_details
      - completion_tokens_details
      properties:
        completion_tokens:
          type: integer
          description: Includes the tokens of reasoning.
          minimum: 0
        completion_tokens_details:
          $ref: '#/components/schemas/CompletionDetails'
        prompt_tokens:
          type: integer
          description: Includes the tokens that were found in the KV cache.
          minimum: 0
        prompt_tokens_details:
          $ref: '#/components/schemas/PromptDetails'
        total_tokens:
          type: integer
          minimum: 0
    Vector:
      oneOf:
      - type: array
        items:
          type: number
          format: float
      - type: string
  securitySchemes:
    key:
      type: http
      scheme: bearer
tags:
- name: Chat
- name: Responses
- name: Messages
- name: Completions
- name: Embeddings and reranking
- name: Tokens
- name: Models and status
