package rest

func (s *server) buildRoutes() {}
