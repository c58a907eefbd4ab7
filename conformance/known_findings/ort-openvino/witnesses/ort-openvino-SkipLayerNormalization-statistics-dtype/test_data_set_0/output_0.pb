
BoutputJb»»ƒ©